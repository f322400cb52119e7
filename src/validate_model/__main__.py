from validate_model.cli import main

main()

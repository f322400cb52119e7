- id: validate-model
  name: validate-model
  description: Check that the model in this repo will load and run on Apple silicon.
  entry: validate-model
  language: python
  args: [".", "--pre-publish", "--depth", "headers"]
  pass_filenames: false
  always_run: true

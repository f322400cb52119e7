"""Read the installed runtimes' source as text, since the parent process never imports them."""

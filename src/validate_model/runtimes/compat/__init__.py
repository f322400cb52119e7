"""What the parent reads of the installed runtimes' source, since it never imports them."""

"""`connect`: a served model, called like the native one."""

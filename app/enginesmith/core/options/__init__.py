"""The means to declare an option and to read its value. `enginesmith.options` lists them all."""

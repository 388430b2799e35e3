"""The commands, one file each. Installed, this package is field_emulator_tools."""

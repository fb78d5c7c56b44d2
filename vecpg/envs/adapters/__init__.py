"""Vector envs in each autoreset mode, and other libraries' envs, behind one interface."""

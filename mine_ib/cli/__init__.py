"""The implementation of the commands. `mine_ib_cli` defines their arguments."""

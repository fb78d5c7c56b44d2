from vecpg.commands.cli import console

if __name__ == "__main__":
    console()

from avalanche_robust.experiments.cli import main

if __name__ == "__main__":
    main()

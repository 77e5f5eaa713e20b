def pytest_addoption(parser):
    parser.addoption("--environment", help="fail if a framework of this environment is missing")

"""The option --script. pytest must know it before it looks for conftest.py, or it takes the fork for a test path."""


def pytest_addoption(parser):
    parser.addoption("--script", help="run the tests that apply to this fork, instead of testing our four scripts")

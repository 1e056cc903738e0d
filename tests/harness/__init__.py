"""What the tests of every task share."""

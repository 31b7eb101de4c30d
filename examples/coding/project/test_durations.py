import unittest

from durations import to_seconds


class DurationTests(unittest.TestCase):
    def test_one_unit(self):
        self.assertEqual(to_seconds("90s"), 90)

    def test_units_add_up(self):
        self.assertEqual(to_seconds("1h30m"), 5400)

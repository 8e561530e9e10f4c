"""For these the runner makes no test database, so the settings still name the real one."""

import unittest

from queue_runtime import ConfigurationError
from queue_runtime.django import runtime
from queue_runtime.django.testing import harness


class Careless(unittest.TestCase):
    def test_the_harness_refuses(self):
        with self.assertRaisesRegex(ConfigurationError, "no test database"), harness():
            pass

    def test_a_worker_refuses(self):
        with self.assertRaisesRegex(ConfigurationError, "no test database"):
            runtime.work_sync(until_idle=True)

"""Steps and Django's transactions, in a worker. The harness's cases check the same."""


def test_steps_commit_with_their_writes(site):
    site.script("""
        manage("migrate", "shop", verbosity=0)
        manage("migrate", "queue_runtime", verbosity=0)
        tasks.check_flows(lambda: runtime.work_sync(until_idle=True))
    """)

from queue_runtime.driver.protocol import Bulk

__all__ = ["Bulk"]

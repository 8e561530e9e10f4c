from datetime import timedelta

from django.core import mail
from django.test import TestCase

from queue_runtime.django.testing import harness
from shop.models import Order


class FulfilmentTests(TestCase):
    def setUp(self):
        self.queue = self.enterContext(harness())
        placed = self.client.post("/orders/", {"email": "ada@example.com"})
        self.order = Order.objects.get(pk=placed.json()["id"])
        self.queue.drain()

    def wait(self, days):
        self.queue.advance(timedelta(days=days))
        self.queue.drain()

    def test_a_packed_order_is_shipped_and_followed_up(self):
        self.client.post(f"/orders/{self.order.pk}/pack/", {"parcel": "RM123"})
        self.queue.drain()
        self.order.refresh_from_db()
        self.assertEqual((self.order.state, self.order.parcel), ("shipped", "RM123"))
        self.assertEqual([m.subject for m in mail.outbox], ["Thank you"])

        self.wait(days=3)
        self.assertEqual([m.subject for m in mail.outbox], ["Thank you", "How did we do?"])

    def test_an_order_that_nobody_packs_is_deleted(self):
        self.wait(days=6)
        self.assertTrue(Order.objects.exists())
        self.wait(days=1)
        self.wait(days=1)
        self.assertFalse(Order.objects.exists())

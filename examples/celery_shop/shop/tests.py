"""The usual ways of testing Celery tasks: eagerly, by a direct call, and with a mock."""

from smtplib import SMTPException
from unittest import mock

from django.core import mail
from django.test import TestCase, override_settings

from shop import tasks
from shop.models import Order


@override_settings(CELERY_TASK_ALWAYS_EAGER=True, PACKING_SECONDS=0)
class OrderTests(TestCase):
    def test_an_order_is_shipped_with_a_receipt(self):
        self.client.post("/orders/", {"email": "ada@example.com", "item": ["book", "pen"]})
        self.assertEqual(Order.objects.get().state, "shipped")
        self.assertEqual(mail.outbox[0].body, "It weighs 420 g.")

    def test_an_unknown_item_fails_the_order(self):
        order = Order.objects.create(email="ada@example.com")
        self.assertTrue(tasks.pack.delay("sofa", order_id=order.id).failed())
        self.assertEqual(Order.objects.get().state, "failed")
        tasks.delete_failed_orders()
        self.assertFalse(Order.objects.exists())

    @mock.patch("shop.tasks.send_mail", side_effect=[SMTPException, 1])
    def test_a_receipt_is_retried(self, send_mail):
        order = Order.objects.create(email="ada@example.com")
        self.assertEqual(tasks.send_receipt.delay(20, order_id=order.id).get(), 20)
        self.assertEqual(send_mail.call_count, 2)

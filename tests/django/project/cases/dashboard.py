import re

from django.conf import settings
from django.contrib.auth.models import Permission, User
from django.test import Client, TestCase, override_settings
from shop import tasks

from queue_runtime.django.testing import harness

HOME = "/admin/queue/"
OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}


class Dashboard(TestCase):
    def setUp(self):
        self.client = Client(enforce_csrf_checks=True)
        self.job = tasks.ship.enqueue_sync(4711)
        self.cancel = f"{HOME}jobs/{self.job.id}/cancel"

    def sign_in(self, *permissions, **fields):
        user = User.objects.create(username="ada", **{"is_staff": True, **fields})
        user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
        self.client.force_login(user)

    def assert_sent_to_sign_in(self):
        for page in ("", "api/jobs", "static/dashboard.css"):
            self.assertEqual(self.client.get(HOME + page).url, f"/admin/login/?next={HOME}{page}")
        self.client.post(self.cancel, headers=OWN_PAGE)
        self.assertEqual(self.job.job_sync().state, "available")

    def test_a_stranger_must_sign_in(self):
        self.assert_sent_to_sign_in()

    def test_permissions_are_not_enough_without_being_staff(self):
        self.sign_in("view_queue", "change_queue", is_staff=False)
        self.assert_sent_to_sign_in()

    def test_being_staff_is_not_enough(self):
        self.sign_in()
        self.assertEqual(self.client.get(HOME).status_code, 403)

    def test_a_viewer_sees_every_page_and_changes_nothing(self):
        self.sign_in("view_queue")
        home = self.client.get(HOME)
        self.assertContains(home, "read-only")
        self.assertIn("default-src 'none'", home["Content-Security-Policy"])
        links = set(re.findall(r'(?:href|src)="(/[^"?#]*)"', home.text))
        self.assertGreater(len(links), 7)
        for link in links:
            self.assertTrue(link.startswith(HOME), link)
            self.assertEqual(self.client.get(link).status_code, 200, link)
        self.assertContains(self.client.get(f"{HOME}jobs/{self.job.id}"), "4711")
        self.assertEqual(self.client.post(self.cancel, headers=OWN_PAGE).status_code, 403)
        self.assertEqual(self.job.job_sync().state, "available")

    def test_a_change_needs_the_permission_and_the_dashboards_own_page(self):
        self.sign_in("change_queue")
        for headers in ({}, {"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://other.test"}):
            self.assertEqual(self.client.post(self.cancel, headers=headers).status_code, 403)
        self.assertEqual(self.job.job_sync().state, "available")
        form = "application/x-www-form-urlencoded"
        done = self.client.post(self.cancel, "", form, headers=OWN_PAGE, follow=True)
        self.assertContains(done, f">{self.job.id}</a> is")
        self.assertEqual(self.job.job_sync().state, "cancelled")

    def test_json_with_a_query_and_a_body_inside_a_harness(self):
        self.sign_in(is_superuser=True)
        with harness():
            self.client.post(f"{HOME}api/queues/pause", {"name": "default"}, "application/json")
            self.assertContains(self.client.get(f"{HOME}api/queues"), '"paused":true')
            self.assertEqual(self.client.get(f"{HOME}api/jobs?limit=no").status_code, 400)
            self.assertEqual(self.client.get(f"{HOME}api/jobs/0999999").status_code, 404)

    def test_the_admin_links_a_viewer_to_it_and_nobody_else(self):
        self.sign_in("view_queue")
        link = "/admin/queue_runtime/queue/"
        index = self.client.get("/admin/")
        self.assertContains(index, f'href="{link}"')
        self.assertNotContains(index, "have permission to view")
        self.assertEqual(self.client.get(link).url, HOME)
        User.objects.get().user_permissions.clear()
        self.assertNotContains(self.client.get("/admin/"), link)

    def test_the_rest_of_the_admin_is_as_it_was(self):
        self.assertEqual(self.client.get("/admin/queues").url, "/admin/login/?next=/admin/queues")
        self.sign_in(is_superuser=True)
        self.assertEqual(self.client.get("/admin/queue").url, HOME)
        self.assertEqual(self.client.get("/admin/auth/user").url, "/admin/auth/user/")

    def test_below_a_script_name_and_with_sign_in_required_everywhere(self):
        middleware = [
            *settings.MIDDLEWARE,
            "django.contrib.auth.middleware.LoginRequiredMiddleware",
        ]
        with override_settings(MIDDLEWARE=middleware):
            self.assert_sent_to_sign_in()
            self.sign_in("view_queue")
            self.assertContains(self.client.get(HOME, SCRIPT_NAME="/shop"), f'"/shop{HOME}jobs"')

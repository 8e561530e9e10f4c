from django.db import models


class Order(models.Model):
    email = models.EmailField()
    state = models.CharField(max_length=20, default="new")
    parcel = models.CharField(max_length=40, blank=True)

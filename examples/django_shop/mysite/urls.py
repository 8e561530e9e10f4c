from django.contrib import admin
from django.urls import include, path
from shop import views

urlpatterns = [
    path("admin/queue/", include("queue_runtime.django.urls")),
    path("admin/", admin.site.urls),
    path("orders/", views.place),
    path("orders/<int:pk>/", views.show),
    path("orders/<int:pk>/pack/", views.pack),
]

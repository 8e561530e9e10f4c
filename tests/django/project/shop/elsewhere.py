"""Nothing imports this as the project starts."""

from shop.tasks import task


@task
async def double(number):
    return 2 * number

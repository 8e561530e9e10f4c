import asyncio
from pathlib import Path

import pytest
import sqlalchemy as sa

EXAMPLE = Path(__file__).parents[2] / "examples" / "pipeline.py"


@pytest.mark.long
async def test_healthy_documents_are_done_and_each_bad_one_is_marked(whole_db_url, processes):
    url = whole_db_url.replace("postgresql:", "postgresql+psycopg:")
    process = await processes.python(EXAMPLE, 100, DATABASE_URL=url)
    output, _ = await asyncio.wait_for(process.communicate(), 90)
    assert b"115 documents are done." in output
    assert b"429 0 times" not in output

    with sa.create_engine(url, poolclass=sa.NullPool).connect() as db:
        query = sa.text("SELECT body, detail FROM documents WHERE status = 'failed'")
        failed = {body: detail for body, detail in db.execute(query)}
    assert failed.keys() == {"crash", "hang", "leak"}
    assert "SIGSEGV" in failed["crash"]

-- oldest code: 1

-- This only adds, so the code of version 1 goes on working. `oldest_code` is raised to 2 later,
-- when a job needs it and the last worker of version 1 has gone.

ALTER TABLE {jobs}
    ADD COLUMN format smallint,
    ADD COLUMN due_at bigint,
    ADD COLUMN wait_until bigint;

CREATE INDEX queue_runtime_jobs_wait ON {jobs} (wait_until) WHERE wait_until IS NOT NULL;

ALTER TABLE {workers} ADD COLUMN format smallint NOT NULL DEFAULT 1;

-- The jobs that are held back until then, with what else each one waits for.
CREATE TABLE {held} (
    job_id bigint PRIMARY KEY,
    waits text COLLATE "C"
);

-- Version 1 reads `oldest_code` only on opening, so one of its workers may sign on, or stand for
-- leader, long after that. The row lock makes that come before or after `oldest_code` is raised.
CREATE OR REPLACE FUNCTION {refuse_old_worker}() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        known integer;
    BEGIN
        IF TG_OP = 'INSERT' THEN
            known = NEW.format;
        ELSE
            known = coalesce((SELECT format FROM {workers} WHERE id = NEW.worker), 1);
        END IF;
        IF known < ANY (SELECT oldest_code FROM {migrations} WHERE version > known FOR SHARE) THEN
            RAISE 'the jobs in this database need newer code than this worker; upgrade queue-runtime';
        END IF;
        RETURN NEW;
    END $$;

CREATE TRIGGER queue_runtime_refuse_old_worker BEFORE INSERT ON {workers}
    FOR EACH ROW EXECUTE FUNCTION {refuse_old_worker}();

CREATE TRIGGER queue_runtime_refuse_old_leader BEFORE UPDATE OF worker ON {leader}
    FOR EACH ROW WHEN (NEW.worker IS NOT NULL) EXECUTE FUNCTION {refuse_old_worker}();

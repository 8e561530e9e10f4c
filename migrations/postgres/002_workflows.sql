-- oldest code: 1

-- This only adds, so the code of version 1 goes on working. `oldest_code` is raised to 2 later,
-- when a job needs it and the last worker of version 1 has gone.

ALTER TABLE {jobs}
    ADD COLUMN format smallint,
    ADD COLUMN due_at bigint,
    ADD COLUMN wait_until bigint;

CREATE INDEX queue_runtime_jobs_wait ON {jobs} (wait_until) WHERE wait_until IS NOT NULL;

ALTER TABLE {workers} ADD COLUMN format smallint NOT NULL DEFAULT 1;

-- Version 1 reads `oldest_code` only on opening, so a worker of its may sign on long after that.
-- The row lock puts signing on and raising `oldest_code` in one order or the other.
CREATE OR REPLACE FUNCTION {refuse_old_worker}() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF NEW.format < (
            SELECT max(oldest_code)
            FROM (SELECT oldest_code FROM {migrations} WHERE version > NEW.format FOR SHARE) AS newer
        ) THEN
            RAISE 'the jobs in this database need newer code than this worker; upgrade queue-runtime';
        END IF;
        RETURN NEW;
    END $$;

CREATE TRIGGER queue_runtime_refuse_old_worker BEFORE INSERT ON {workers}
    FOR EACH ROW EXECUTE FUNCTION {refuse_old_worker}();

// graphile-worker and pg-boss as contestants, with their fastest documented settings and no barrier.
// See benches/figures/contestant.rs. Usage: node peers.js graphile-worker|pg-boss setup|work

import { Logger, run, runMigrations } from "graphile-worker";
import pg from "pg";
import { PgBoss } from "pg-boss";
import { Pool } from "undici";

const { DATABASE_URL: connectionString = "", RECEIVER_URL = "", CONCURRENCY } = process.env;
const db = new pg.Pool({ connectionString });

/** @param {string} statement enqueues `effect` */
const defineEnqueue = (statement) =>
  db.query(`create function bench_enqueue(n bigint, token text, body text) returns void language plpgsql as $$
            declare effect json := json_build_object('token', token, 'text', body);
            begin ${statement}; end $$`);

/** @type {Record<string, () => Promise<unknown>>} */
const commands = {
  async "graphile-worker setup"() {
    await runMigrations({ connectionString });
    await defineEnqueue("perform graphile_worker.add_job('send', effect, job_key => n::text)");
    await db.query(`create function bench_enqueue_many(batch bench_effect[]) returns void language sql as $$
      select count(*) from graphile_worker.add_jobs(array(
        select ('send', json_build_object('token', token, 'text', body), null, null, null, n::text, null, null)
          ::graphile_worker.job_spec
        from unnest(batch))) $$`);
  },

  async "graphile-worker work"() {
    const concurrentJobs = Number(CONCURRENCY);
    const { origin, pathname: path } = new URL(RECEIVER_URL);
    const http = new Pool(origin, { connections: concurrentJobs });
    /** @param {unknown} effect */
    const send = async (effect) => {
      const headers = { "content-type": "application/json" };
      const reply = await http.request({ path, method: "POST", headers, body: JSON.stringify(effect) });
      await reply.body.dump();
    };
    const batching = { localQueue: { size: 1000 }, completeJobBatchDelay: 0, failJobBatchDelay: 0 };
    const worker = { connectionString, concurrentJobs, maxPoolSize: 10, ...batching };
    const runner = await run({ preset: { worker }, taskList: { send }, logger: new Logger(() => () => {}) });
    await runner.promise;
  },

  // It enters only the race to enqueue.
  async "pg-boss setup"() {
    const boss = await new PgBoss({ connectionString }).start();
    await boss.createQueue("send");
    await defineEnqueue(`insert into pgboss.job (name, data, policy, expire_seconds, retry_limit)
                         values ('send', effect, 'standard', 5, 20)`);
  },
};

await commands[process.argv.slice(2).join(" ")]();
process.exit(0);

"""Upsampling, with the test in the place of the workers and a server of our own as the model."""

import base64
import io
import json
from pathlib import Path

import pytest
import sqlalchemy as sa
from PIL import Image

from reelq.api.upsampling.forms import VIDEO_FORM
from reelq.api.upsampling.upsampler import PromptUpsampler
from reelq.jobs.batches.service import BatchService
from reelq.jobs.queue import transitions
from reelq.jobs.queue.recipes import recipe_of
from reelq.jobs.storage import uploads
from reelq.spec.batch import NewBatch, NewRows, RowFilter
from reelq.spec.errors import CannotServe, InvalidRequest
from reelq.spec.job import Tenant
from reelq.spec.upload import Source
from support.commands import runner
from support.llm import completion
from support.queues import AT_ONCE, CRASH
from support.receiver import reply

only_sqlite = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture
def new_upsampler(queue, receiver):
    """Each answer of the model is a different one."""
    receiver.answer = lambda _: completion({"temporal_caption": f"answer {len(receiver.received)}"})
    made = []

    def make(**settings):
        settings = {"llm_url": receiver.url, "llm_model": "big", "retry_seconds": 0} | settings
        queue.service.settings = queue.settings.model_copy(update=settings)
        made.append(PromptUpsampler(queue.service))
        return made[-1]

    yield make
    for upsampler in made:
        upsampler.close()


@pytest.fixture
def upsampler(new_upsampler):
    return new_upsampler(llm_concurrency=1)


def turn(upsampler):
    """Ask for one prompt, and say whether there was any."""
    if job := upsampler.take():
        upsampler.upsample(job)
    return job is not None


def question(asked):
    return asked.json["messages"][0]["content"]


def test_job_waits_off_the_gpus_and_keeps_its_prompt_for_a_retry(queue, receiver, upsampler):
    answer = {"temporal_caption": "A café", "num_frames": 901, "duration": "99s"}
    receiver.answer = lambda _: completion(f"Sure!\n```json\n{json.dumps(answer)}\n```")
    replica = queue.join()
    job = queue.submit(prompt="A {form} robot", upsample_prompt=True, num_frames=49)
    plain, later = queue.submit(), queue.submit()
    assert (job.queue_position, plain.queue_position) == (None, 1)
    assert queue.run_next(replica).id == plain.id

    assert turn(upsampler) and not turn(upsampler)
    text = question(receiver.received[0])
    assert "A {form} robot" in text and "2.0 seconds" in text
    for _ in range(2):  # It has kept its place before the later job.
        claim = queue.claim(replica)
        recipe = recipe_of(queue.db, queue.service.texts, claim)
        transitions.fail(queue.db, claim.ticket, CRASH, 0, AT_ONCE)
        assert (claim.job.id, recipe.num_frames, recipe.warnings) == (job.id, 49, ())
    stated = {"duration": "2s", "resolution": {"H": 64, "W": 64}, "aspect_ratio": "1,1", "fps": 24}
    assert json.loads(recipe.prompt) == answer | stated
    job = queue.get(job.id)
    assert (job.request["prompt"], job.upsampled_prompt) == ("A {form} robot", answer)
    assert (job.provenance.upsampled_by, len(receiver.received)) == ("big", 1)
    assert queue.get(later.id).status == "queued"


def test_paused_batch_is_upsampled_once_for_each_row(queue, receiver, upsampler):
    batches, replica = BatchService(queue.service), queue.join()
    batches.open("default", NewBatch(name="b"))
    batches.set_paused("default", "b", True)

    def submit(outputs, **defaults):
        rows = [
            {"id": n, "prompt": "A car", "output_index": i} for n in "ab" for i in range(outputs)
        ]
        taken = batches.add_rows(Tenant(), "b", NewRows(rows=rows, defaults=defaults))
        while turn(upsampler):
            pass
        page = batches.rows("default", "b", RowFilter(), 100, None, "")
        return taken.changed, {(row.id, str(row.job.upsampled_prompt)) for row in page.data}

    _, prompts = submit(2, upsample_prompt=True)
    assert prompts == {
        ("a", "{'temporal_caption': 'answer 1'}"),
        ("b", "{'temporal_caption': 'answer 2'}"),
    }
    assert queue.claim(replica) is None
    assert submit(3, upsample_prompt=True, size="32x32") == (4, prompts)
    batches.cancel("default", "b")
    batches.retry(Tenant(), "b", reseed=False)
    assert submit(3, upsample_prompt=True, size="32x32") == (0, prompts)
    assert len(receiver.received) == 2
    assert submit(3, size="32x32") == (6, {("a", "None"), ("b", "None")})


@only_sqlite
@pytest.mark.parametrize(
    "bad",
    [
        "I cannot",
        {"error": "no"},
        {"context": "Not a prompt"},
        {"temporal_caption": "I cannot help with this request"},
        VIDEO_FORM,
        {"temporal_caption": "x" * 10**5},
    ],
    ids=["prose", "error", "one key", "refusal", "the form", "too long"],
)
def test_malformed_answer_is_asked_for_again_and_then_fails_the_job(
    queue, receiver, upsampler, bad
):
    answers = iter([bad, bad, {"temporal_caption": "At last"}, bad, bad, bad])
    receiver.answer = lambda _: completion(next(answers))
    lucky, unlucky = (queue.submit(upsample_prompt=True) for _ in range(2))
    assert turn(upsampler) and turn(upsampler)
    assert queue.get(lucky.id).upsampled_prompt == {"temporal_caption": "At last"}
    job = queue.get(unlucky.id)
    assert (job.status, job.error.code, job.attempts) == ("failed", "upsampling_failed", 0)
    assert "3 answers in a row were malformed" in job.error.message


def test_failure_is_counted_by_the_batch(queue, receiver, upsampler):
    receiver.answer = lambda _: reply(400, b"Too long")
    batches = BatchService(queue.service)
    batches.open("default", NewBatch(name="b"))
    rows = [
        {"id": 1, "prompt": "A car", "output_index": i, "upsample_prompt": True} for i in (0, 1)
    ]
    batches.add_rows(Tenant(), "b", NewRows(rows=rows))
    turn(upsampler)
    batch = batches.close("default", "b")
    assert (batch.status, batch.failures[0].rows) == ("completed", 2)
    assert "answered 400: Too long" in batch.failures[0].message


def test_endpoint_that_is_away_costs_no_attempt_and_is_reported(queue, receiver, upsampler):
    working, receiver.answer = receiver.answer, lambda _: reply(401)
    batches = BatchService(queue.service)
    batches.open("default", NewBatch(name="b"))
    rows = [{"id": 1, "prompt": "A car", "upsample_prompt": True}]
    batches.add_rows(Tenant(), "b", NewRows(rows=rows))
    for _ in range(2 * transitions.MOST_DEFERRALS):
        queue.sql("UPDATE jobs SET upsampling_due_at = NULL")
        assert turn(upsampler)
    (job,) = queue.service.list(None).data
    assert (job.status, job.attempts) == ("queued", 0)
    assert "check REELQ_LLM_KEY" in job.warnings[-1] == batches.get("default", "b").warnings[-1]
    receiver.answer = working
    queue.sql("UPDATE jobs SET upsampling_due_at = NULL")
    turn(upsampler)
    assert "LLM" not in str(queue.get(job.id).warnings)
    assert queue.claim(queue.join()).job.deferrals == 0


@only_sqlite
def test_endpoint_that_hangs_is_given_up_on_and_named_as_slow(queue, receiver, new_upsampler):
    upsampler, receiver.answer = new_upsampler(llm_timeout_seconds=0.1), receiver.hang
    job = queue.submit(upsample_prompt=True)
    turn(upsampler)
    assert "does not answer in 0.1 s" in queue.get(job.id).warnings[0]


@only_sqlite
def test_endpoint_that_refuses_options_is_asked_without(queue, receiver, upsampler):
    working = receiver.answer
    receiver.answer = lambda asked: (
        reply(400) if "response_format" in asked.json else working(asked)
    )
    job = queue.submit(upsample_prompt=True)
    turn(upsampler)
    assert "temporal_caption" in queue.get(job.id).upsampled_prompt


@only_sqlite
def test_question_that_always_breaks_the_endpoint_fails_its_job_alone(queue, receiver, upsampler):
    working = receiver.answer
    receiver.answer = lambda asked: (
        reply(500, b"Boom") if b"Poison" in asked.body else working(asked)
    )
    hopeless, other = (
        queue.submit(prompt=text, upsample_prompt=True) for text in ("Poison", "A car")
    )
    assert turn(upsampler) and turn(upsampler) and not turn(upsampler)
    assert "answered 500: Boom" in queue.get(hopeless.id).error.message
    assert queue.get(other.id).upsampled_prompt


@only_sqlite
def test_tenants_take_turns_and_share_the_open_questions(queue, receiver, new_upsampler):
    upsampler = new_upsampler(llm_concurrency=4)
    for tenant in "aaaaaabbb":
        queue.submit(
            tenant, upsample_prompt=True, priority="interactive" if tenant == "a" else "bulk"
        )
    taken = [upsampler.take() for _ in range(4)]
    assert sorted(job.tenant for job in taken) == list("aabb") and upsampler.take() is None
    for job in taken:
        if job.tenant == "b":
            upsampler.upsample(job)
    assert [upsampler.take().tenant for _ in range(2)] == ["b", "a"]


def test_another_api_takes_over_only_when_the_lease_runs_out(queue, receiver, new_upsampler):
    frozen, other = new_upsampler(), new_upsampler()
    job, cancelled = (queue.submit(upsample_prompt=True) for _ in range(2))
    taken = frozen.take(), frozen.take()
    queue.service.cancel(cancelled.id, None)
    assert not turn(other)
    queue.sql("UPDATE jobs SET upsampling_due_at = created_at")
    assert turn(other)
    for record in taken:
        frozen.upsample(record)
    assert queue.get(job.id).upsampled_prompt == {"temporal_caption": "answer 1"}
    assert queue.get(cancelled.id).status == "cancelled"


@only_sqlite
def test_model_sees_the_inputs_first_frame_and_the_users_template(
    queue, receiver, new_upsampler, tmp_path
):
    template = tmp_path / "template.txt"
    template.write_text("Describe {clip}")
    with pytest.raises(CannotServe, match=r"needs \{prompt\}"):
        new_upsampler(upsample_template=template)
    template.write_text('As {"scene": ...}: {prompt}')
    upsampler, receiver.answer = (
        new_upsampler(upsample_template=template),
        lambda _: completion({"scene": 1}),
    )
    file = io.BytesIO()
    Image.new("RGB", (1536, 512), "red").save(file, "PNG")
    content = uploads.Content.of("default", file)
    upload = uploads.add(queue.db, queue.store, content, "image", Source(1536, 512))
    job = queue.submit(upsample_prompt=True, input=upload.id)
    turn(upsampler)
    picture, text = question(receiver.received[0])
    frame = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
    assert frame.size == (768, 256) and frame.getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert text["text"] == 'As {"scene": ...}: A robot'
    assert queue.get(job.id).upsampled_prompt == {"scene": 1}


@only_sqlite
def test_what_cannot_be_upsampled_is_refused_or_left_alone(queue, new_upsampler):
    with pytest.raises(InvalidRequest, match="REELQ_LLM_URL"):
        queue.submit(upsample_prompt=True)
    batches = BatchService(queue.service)
    batches.open("default", NewBatch(name="b"))
    rows = NewRows(rows=[{"id": 1, "prompt": "A car"}], defaults={"upsample_prompt": "yes"})
    with pytest.raises(InvalidRequest, match="REELQ_LLM_URL"):
        batches.add_rows(Tenant(), "b", rows)
    new_upsampler(), queue.join()
    with pytest.raises(InvalidRequest, match="actions were trained on short prompts"):
        queue.submit(upsample_prompt=True, action_mode="policy")
    queue.service.router.cards()
    job = queue.submit(prompt='{"context": "A car"}', upsample_prompt=True)
    assert job.queue_position == 1 and "structured already" in job.warnings[0]


def test_example_in_the_guide_has_the_keys_that_we_ask_for():
    example = json.loads((Path(__file__).parents[2] / "examples/prompt.json").read_text())
    assert list(example) == [*VIDEO_FORM, "resolution", "aspect_ratio", "duration", "fps"]
    assert list(example["subjects"][0]) == list(VIDEO_FORM["subjects"][0])


@pytest.mark.slow
def test_batch_is_upsampled_and_read_before_its_clips_are_made(
    new_site, receiver, monkeypatch, capsys, tmp_path
):
    receiver.answer = lambda _: completion({"temporal_caption": "A red car"})
    site = new_site("embedded", llm_url=receiver.url)
    site.start()
    reelq = runner(site.url, monkeypatch, capsys, tmp_path)
    (tmp_path / "rows.csv").write_text("id,prompt,upsample_prompt\na,A car,TRUE\nb,A bus,\n")
    assert "is paused" in reelq("submit", "rows.csv", "--name=b", "--num-outputs=2", "--paused").err
    line = {"id": "a", "prompt": "A car", "upsampled_prompt": {"temporal_caption": "A red car"}}
    assert json.loads(reelq("batch", "prompts", "b").out) == line
    assert json.loads(reelq("batch", "status", "b", "--json").out)["counts"]["queued"] == 4
    reelq("batch", "resume", "b")
    reelq("batch", "watch", "b")
    reelq("export", "b", "out")
    (index,) = tmp_path.glob("out/**/metadata.jsonl")
    records = [json.loads(line) for line in index.read_text().splitlines()]
    read = [json.loads(record["provenance"])["request"]["prompt"][:32] for record in records]
    assert read == ['{"temporal_caption": "A red car"'] * 2 + ["A bus"] * 2
    both = [(record["prompt"], record["upsampled_prompt"]) for record in records[1:3]]
    assert both == [("A car", '{"temporal_caption": "A red car"}'), ("A bus", None)]
    (tmp_path / "rows.json").write_text('[{"prompt": {"context": "A van"}}]')
    reelq("submit", "rows.json", "--name=c", "--upsample-prompt", "--paused")
    assert json.loads(reelq("batch", "prompts", "c").out)["upsampled_prompt"] is None
    assert len(receiver.received) == 1


@pytest.mark.slow
@pytest.mark.parametrize("database", ["postgres"])
def test_neither_claims_nor_the_upsampler_read_through_a_backlog_of_prompts(queue, upsampler):
    replica, first = queue.join(), queue.submit(upsample_prompt=True)
    kept = "status, awaits_prompt, lane_id, pool, priority, tenant, request, created_at"
    queue.sql(
        f"INSERT INTO jobs (id, place, upsampling_key, {kept}) "
        f"SELECT id || n, place + n, id || n, {kept} FROM jobs, generate_series(1, 20000) n"
    )
    queue.sql("ANALYZE")
    statements = []

    def note(connection, cursor, statement, parameters, *_):
        statements.append((statement, parameters))

    with queue.db.connect() as connection:
        sa.event.listen(connection.engine, "before_cursor_execute", note)
        assert queue.claim(replica) is None and turn(upsampler)
        assert queue.claim(replica).job.id == first.id
        sa.event.remove(connection.engine, "before_cursor_execute", note)
        pages = {}
        for statement, parameters in statements:
            if "FROM jobs" in statement:
                explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}"
                plan = connection.exec_driver_sql(explain, parameters).scalar()[0]["Plan"]
                pages[statement] = plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]
    assert len(pages) > 4 and {sql: count for sql, count in pages.items() if count > 100} == {}

//! The Python package, driving the real binary.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;

use crate::support::*;

/// The stand-in's options are in `OPTIONS`.
pub(crate) fn python(world: &World, script: &str) -> Command {
    let folder = std::path::Path::new(LLMJOB).parent().unwrap().display();
    let path = world.command("printenv").arg("PATH").ok();
    let on = world.target.trim_start_matches("--on ");
    let opening =
        format!("import llmjob\nOPTIONS = dict(on='{on}', command='stand-in --port {{port}}')\n");
    let mut command = world.command(testbed("python/bin/python"));
    command
        .env("PATH", format!("{folder}:{path}"))
        .env("PYTHONPATH", repository("python"))
        .args(["-Bu", "-c", &(opening + script)]);
    command
}

/// Returns once a line of its stderr holds `words`.
fn spawn_until(mut command: Command, words: &str) -> Child {
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains(words)));
    child
}

#[test]
fn python_serves_changes_lists_and_releases_at_the_end_of_its_block() {
    let world = World::local();
    let script = "
import asyncio
ask = dict(model='m', messages=[{'role': 'user', 'content': 'Hi'}], max_tokens=2, temperature=0)
try:
    with llmjob.serve('m', for_='1h', env={'A': 'b c'}, lenient=False, **OPTIONS) as endpoint:
        assert endpoint.client().chat.completions.create(**ask).choices[0].message.content == ' 0 1'
        assert asyncio.run(endpoint.async_client().chat.completions.create(**ask)).usage.completion_tokens == 2
        endpoint.set(replicas=2)
        endpoint.wait()
        assert endpoint.status()['models'][0]['replicas'] == 2
        with llmjob.connect('m') as other:
            assert (other.url, other.api_key) == (endpoint.url, endpoint.api_key)
        assert [one['state'] for one in llmjob.ls()] == ['ready']
        raise KeyError
except KeyError:
    assert llmjob.ls() == []
for options, words in [({'time': 'soon'}, 'soon'), ({'colour': 'red'}, '--colour'), ({'replicas': 0}, 'replicas')]:
    try:
        llmjob.serve('m', **OPTIONS, **options)
    except llmjob.UsageError as error:
        assert words in error.message and error.hint in str(error), error
    else:
        raise AssertionError(options)
";
    let outcome = python(&world, script)
        .env("http_proxy", "http://127.0.0.1:9")
        .outcome();
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    assert_has(
        &outcome.stderr,
        &["ready      http://", "ended      it was stopped"],
    );
    world.assert_ended("stopped");
}

#[test]
fn python_clients_trust_the_endpoints_own_certificate() {
    let script = "
import asyncio
async def models(client):
    return await client.models.list()
with llmjob.serve('m', tls=True, **OPTIONS) as endpoint:
    assert endpoint.url.startswith('https://')
    assert endpoint.client().models.list().data[0].id == 'm'
    assert asyncio.run(models(llmjob.connect('m').async_client())).data[0].id == 'm'
";
    python(&World::local(), script).ok();
}

#[test]
fn python_that_is_killed_releases_its_job_even_if_a_worker_lives_on_but_not_a_detached_one() {
    let world = World::local();
    let script = "
import os, sys
endpoint = llmjob.serve('m', **OPTIONS)
if os.fork():
    print('forked', file=sys.stderr)
sys.stdin.read()
";
    let mut command = python(&world, script);
    command.stdin(Stdio::piped());
    let mut interpreter = spawn_until(command, "forked");
    let worker_input = interpreter.stdin.take();
    interpreter.kill().unwrap();
    interpreter.wait().unwrap();
    world.wait_for("ended");
    drop(worker_input);
    world.assert_ended("stopped");

    let url = python(
        &world,
        "with llmjob.serve('m', detach=True, **OPTIONS) as endpoint: print(endpoint.url)",
    )
    .ok();
    http::assert_answers(&url);
    python(&world, "llmjob.connect().stop()").ok();
    world.assert_ended("stopped");
}

#[test]
fn python_that_is_interrupted_while_queued_on_slurm_leaves_no_job() {
    let world = World::slurm();
    // A shell's background job inherits an ignored interrupt.
    let script = "import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
llmjob.serve('m', sbatch_arg=['--begin=now+1hour'], **OPTIONS)";
    let mut interpreter = spawn_until(python(&world, script), "in devel");
    signal(interpreter.id().into(), Signal::INT);
    assert!(!interpreter.wait().unwrap().success());
    assert_eq!(world.status()["state"], "ended");
    world.assert_ended("stopped");
}

#[test]
fn python_frames_and_parquet_keep_their_types_and_get_the_exact_text() {
    let world = World::local();
    world.serve("");
    let script = r#"
import datetime, decimal, numpy, pandas, polars, pyarrow, pyarrow.parquet as parquet
texts = ['=1+1', 'a\u2028b', '', '-3'] * 75
frame = pandas.DataFrame({'id': '007', 'text': texts, 'when': pandas.Timestamp('2026-01-01', tz='Europe/Oslo')}, index=range(600, 0, -2))
frame['kind'] = pandas.Categorical(texts)
labelled = llmjob.batch(frame, prompt='say {text}', endpoint='m')
pandas.testing.assert_frame_equal(labelled[frame.columns], frame)
assert list(labelled['answer'].fillna('')) == texts and list(labelled['error'].notna()) == [not text for text in texts]
assert list(labelled)[4:] == ['answer', 'finish_reason', 'error']

schema = {'type': 'object', 'properties': {'n': {'type': 'integer'}}}
counted = llmjob.batch(polars.DataFrame({'m': [4, None, 6]}), prompt='say {{"n": {m}}}', schema=schema, endpoint='m')
assert counted['n'].to_list() == [4, None, 6] and 'empty' in counted['error'][1]

table = pyarrow.Table.from_pandas(frame)
for name, value in [('price', decimal.Decimal('1.50')), ('tags', ['a', None]), ('day', datetime.date(2026, 1, 2)), ('raw', b'\xff')]:
    table = table.append_column(name, pyarrow.array([value] * 300))
parquet.write_table(table, 'in.parquet', row_group_size=100)
for limit in (260, None):
    llmjob.batch('in.parquet', 'out.parquet', prompt='say {text} {price} {day}', endpoint='m', limit=limit)
    written = parquet.read_table('out.parquet')
    assert written.select(table.column_names).to_pylist() == table.slice(0, limit).to_pylist()
    assert written.select(table.column_names).schema.types == parquet.read_table('in.parquet').schema.types
assert written['answer'][0].as_py() == '=1+1 1.50 2026-01-02'
assert list(pandas.read_parquet('out.parquet').index) == list(frame.index)
assert '2026-01-01T00:00:00+01:00' in llmjob.batch('in.parquet', 'out.csv', prompt='say {id}', endpoint='m', limit=1).read_text()

floats = [0.1, float('inf'), float('-inf'), float('nan'), None, 1e30, -0.0]
extremes = polars.DataFrame({'id': 'a', 'wide': floats, 'narrow': polars.Series(floats, dtype=polars.Float32)})
extremes.write_parquet('floats.parquet')
rows = llmjob.batch('floats.parquet', 'floats.csv', prompt='say {id}', endpoint='m')
assert polars.read_csv(rows, columns=extremes.columns, schema_overrides=extremes.schema).equals(extremes), rows.read_text()

vectors = numpy.load(llmjob.batch('in.parquet', 'out.npy', embed='text', endpoint='m'))
assert vectors.shape == (300, 2) and numpy.isnan(vectors[2]).all() and list(vectors[299]) == [2, 0.5]
llmjob.batch('in.parquet', 'vectors.parquet', embed='id', endpoint='m')
assert polars.read_parquet('vectors.parquet')['embedding'].to_list() == [[3, 0.5]] * 300
"#;
    python(&world, script).ok();
}

#[test]
fn python_frames_give_the_prompt_what_the_user_sees_and_mistakes_are_named() {
    let world = World::local();
    world.serve("");
    let script = r#"
import datetime, numpy, pandas, polars, pydantic
def said(frame, prompt, **options):
    return list(llmjob.batch(frame, prompt='say ' + prompt, endpoint='m', **options)['answer'])
def refusal(frame, prompt, **options):
    try:
        said(frame, prompt, **options)
    except llmjob.Error as error:
        return str(error)

frame = pandas.DataFrame({
    'price': [19.99, numpy.inf], 'small': numpy.array([0.1, numpy.nan], 'float32'), 'n': pandas.array([1, None]),
    'day': pandas.to_datetime(['2020-01-02', None]), 'tags': [['é/x'], numpy.array([1])], 'image': [b'\xff\xd8', object()],
}, index=pandas.Index(['a', 'b'], name='id'))
assert said(frame, '{id}|{price}|{small}|{n}|{day}|{tags}') == ['a|19.99|0.1|1|2020-01-02|["é/x"]', 'b|inf||||[1]']
images = polars.DataFrame({'image': [{'bytes': b'\xff'}], 'small': polars.Series([0.1], dtype=polars.Float32), 'day': [datetime.date(2020, 1, 2)]})
assert said(images, '{small} {day}') == ['0.1 2020-01-02']
assert llmjob.batch(frame, prompt='{id}', dry_run=True)['body']['messages'][0]['content'] == 'a'

class Label(pydantic.BaseModel):
    self: int | None
assert list(llmjob.batch(frame[:1], prompt='say {{"self": {n}}}', schema=Label, endpoint='m')['self']) == [1]
assert 'it is not JSON' in refusal(frame, '{id}', schema=Label) and 'llmjob-' not in refusal(frame, '{id}', schema=Label)
assert refusal(frame, '{text}').startswith('the frame has no column "text"')
assert 'no rows' in refusal(frame[:0], '{id}') and 'two columns called n' in refusal(frame[['n', 'n']], '{n}')
"#;
    python(&world, script).ok();
}

#[test]
fn python_keeps_long_integers_and_late_dates_as_they_were() {
    let world = World::local();
    world.serve("");
    let script = r#"
import datetime, pandas, polars, pyarrow, pyarrow.parquet as parquet
long = 2**53 + 1
schema = {'type': 'object', 'properties': {'n': {'type': 'number'}}}
for make in (pandas.DataFrame, polars.DataFrame):
    for other in ('oops', '0.5'):
        answered = llmjob.batch(make({'m': [str(long), other]}), prompt='say {{"n": {m}}}', schema=schema, endpoint='m')
        assert int(answered['n'][0]) == long, answered

mixed = llmjob.batch(polars.DataFrame({'m': ['true', '2.5']}), prompt='say {{"n": {m}}}', schema={'properties': {'n': {}}}, endpoint='m')
assert mixed['n'][0] is True

day = datetime.date(2020, 1, 1)
parquet.write_table(pyarrow.table({'day': pyarrow.array([day, day], pyarrow.date64()), 'x': [1, float('nan')]}), 'days.parquet')
days = parquet.read_table(llmjob.batch('days.parquet', 'days-out.parquet', prompt='say {x}', endpoint='m')).to_pydict()
assert days['day'] == [day, day] and days['answer'] == ['1.0', None], days
pandas.DataFrame({'month': pandas.period_range('2024-01', periods=1, freq='M')}).to_parquet('months.parquet')
try:
    llmjob.batch('months.parquet', 'months.csv', prompt='say {month}', endpoint='m')
except llmjob.UsageError as error:
    assert 'pandas.period' in error.message, error
else:
    raise AssertionError

last_day = pyarrow.array([datetime.datetime(9999, 12, 31)], pyarrow.timestamp('us'))
parquet.write_table(pyarrow.table({'until': last_day}), 'in.parquet', use_deprecated_int96_timestamps=True, store_schema=False)
llmjob.batch('in.parquet', 'out.parquet', prompt='say {until}', endpoint='m')
[row] = parquet.read_table('out.parquet').to_pylist()
assert row['until'].year == 9999 and row['answer'].startswith('9999-12-31'), row
"#;
    python(&world, script).ok();
}

#[test]
fn python_resumes_a_frames_batch_that_has_met_its_walltime() {
    let world = World::local();
    let script = r#"
import os, pandas
notes = os.path.abspath('../notes')
frame = pandas.DataFrame({'text': ['say a', 'say b', '{"hold_after": 0}']})
def label(time):
    return llmjob.batch(frame, prompt='{text}', model='m', env={'NOTES': notes}, time=time, **OPTIONS)
try:
    label('8s')
except llmjob.Error:
    open(f'{notes}/go', 'w').close()
else:
    raise AssertionError
assert list(label('5m')['answer'][:2]) == ['a', 'b']
assert llmjob.ls(all=True)[-1]['models'][0]['counts']['requests'] == 1
assert os.listdir('../state/frames') == []
"#;
    python(&world, script).ok();
}

#[test]
fn python_stops_only_its_own_endpoint_shows_no_secret_and_needs_no_exit_status() {
    let script = r#"
import os, pandas, signal, subprocess, threading, time
notes = os.path.abspath('../notes')
old = llmjob.serve('m', **OPTIONS)
old.stop()
with llmjob.serve('m', env={'TOKEN': 's3' + 'cret', 'NOTES': notes}, **OPTIONS) as new:
    old.stop()
    assert new.status()['state'] == 'ready'
    assert 's3' + 'cret' not in subprocess.getoutput('ps axww')
    assert 'TOKEN=s3' + 'cret' in new.client().post('/echo', body={}, cast_to=object)['env']

    held = '{{"hold_after": 0, "user": "un' + 'said {text}"}}'
    asking = threading.Thread(target=lambda: new.batch(['a'], prompt=held, output='held.jsonl'))
    asking.start()
    while not new.status()['models'][0]['counts']['in_flight']:
        time.sleep(0.05)
    assert 'un' + 'said' not in subprocess.getoutput('ps axww')
    open(f'{notes}/go', 'w').close()
    asking.join()

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    open('in.csv', 'w').write('text\na\n')
    llmjob.batch('in.csv', 'out.csv', prompt='say {text}', endpoint='m')
    for options in ({'prompt': '{other}'}, {'colour': 'red'}):
        try:
            llmjob.batch('in.csv', 'failed.csv', endpoint='m', **options)
        except llmjob.UsageError:
            continue
        raise AssertionError(options)
"#;
    python(&World::local(), script).ok();
}

/// Runs a notebook in a real kernel, types `sesame` at any prompt, and returns all that its cells show.
fn run_notebook(world: &World, notebook: &str) -> Command {
    let script = format!(
        "
import jupyter_client.manager, nbformat
manager, kernel = jupyter_client.manager.start_new_kernel()
def answer(message):
    print('asked:', message['content'])
    kernel.input('sesame')
try:
    for cell in nbformat.read('{notebook}', as_version=4).cells:
        if cell.cell_type == 'code':
            show = lambda message: print(message['content'].get('text') or message['content'].get('data') or '')
            reply = kernel.execute_interactive(cell.source, allow_stdin=True, stdin_hook=answer, output_hook=show)
            assert reply['content']['status'] == 'ok', reply['content']
finally:
    manager.shutdown_kernel()
"
    );
    python(world, &script)
}

#[test]
fn real_llamacpp_serves_the_example_notebook_in_python_on_slurm_after_a_second_factor() {
    let world = World::slurm();
    let _turn = engine_turn();
    world.provide("llamacpp");
    world.configure("[profiles.'slurm:cluster-mfa']\ngpus = 0\ncpus = 1");
    let shown = run_notebook(&world, &repository("examples/label.ipynb"))
        .env("MODEL", testbed("models/chat.gguf"))
        .env("ON", "slurm:cluster-mfa")
        .ok();
    assert_has(
        &shown,
        &[
            "password: \", 'password': True",
            "queued ",
            "ready ",
            "Paris",
            "007",
            "2 answered and 0 failed",
            "ended ",
        ],
    );
    assert_eq!(shown.matches("asked:").count(), 1);
    world.assert_ended("stopped");
}

#[test]
fn python_shares_an_endpoint_between_threads_and_tasks_until_the_last_leaves() {
    let world = World::local();
    let script = "
import asyncio, pandas, threading
from concurrent.futures import ThreadPoolExecutor
ask = dict(model='m', messages=[{'role': 'user', 'content': 'Hi'}], max_tokens=1, temperature=0)
all_in, turns = threading.Barrier(3), [threading.Event() for _ in range(4)]
def work(number):
    with llmjob.serve('m', **OPTIONS) as endpoint:
        all_in.wait(100)
        assert turns[number].wait(100)
        assert endpoint.client(max_retries=0).chat.completions.create(**ask).choices[0].message.content == ' 0'
    turns[number + 1].set()
turns[0].set()
list(ThreadPoolExecutor(3).map(work, range(3)))
assert llmjob.ls() == [] and len(llmjob.ls(all=True)) == 1

llmjob.serve('m', **OPTIONS)
llmjob.serve('m', **OPTIONS).stop()
assert llmjob.ls() == []

async def main():
    async with llmjob.aserve('m', **OPTIONS) as endpoint:
        async with llmjob.serve('m', **OPTIONS) as same:
            assert llmjob.connect(same).url == endpoint.url
        frame = pandas.DataFrame({'text': ['a']})
        assert list(endpoint.batch(frame, prompt='say {text}').answer) == ['a']
        assert list(llmjob.batch(frame, endpoint=endpoint, prompt='say b{text}').answer) == ['ba']
    assert llmjob.ls() == []

    async def slow():
        async with llmjob.aserve('m', env={'LOAD_MS': 600_000}, **OPTIONS):
            raise AssertionError
    task = asyncio.create_task(slow())
    while [one['state'] for one in llmjob.ls()] != ['loading']:
        await asyncio.sleep(0.1)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and llmjob.ls() == []
asyncio.run(main())

for call, hint in [(lambda: llmjob.serve('m', replicsa=2), 'replicas'), (lambda: llmjob.batch('a', 'b', max_token=1), 'max_tokens')]:
    try:
        call()
    except TypeError as error:
        assert f'did you mean {hint!r}?' in str(error), error
    else:
        raise AssertionError(hint)
";
    python(&world, script).ok();
    world.assert_released();
}

#[test]
fn python_runs_a_study_on_frames_and_parquet_repeats_each_row_with_its_types() {
    let world = World::local();
    let script = "
import datetime, pandas, polars
data = {'text': ['it is good', 'it is bad'] * 150, 'truth': ['good'] * 300, 'day': [datetime.date(2026, 1, 2)] * 300}
questions = {
    'tone': {'prompt': '{text}', 'labels': ['good', 'bad'], 'gold': 'truth'},
    'form': {'prompt': 'say {{\"n\": 1, \"of\": \"{text}\"}}', 'temperature': 0, 'schema': {'properties': {'n': {'type': 'integer'}}}},
}
frame = pandas.DataFrame(data, index=range(1000, 1300))
with llmjob.serve('m', 'n', **OPTIONS) as endpoint:
    answered = endpoint.batch(frame, questions=questions, samples=2)
    assert list(answered.index[:5]) == [1000] * 4 + [1001], answered
    assert answered.iloc[7][['model', 'sample', 'tone', 'tone_p_bad', 'form_n']].tolist() == ['n', 2, 'bad', 0.75, 1], answered
    assert answered.attrs['scores'][0]['accuracy']['value'] == 0.5
    in_polars = endpoint.batch(polars.DataFrame(data), questions=questions, samples=2)
    assert in_polars['tone'].to_list() == answered['tone'].tolist()

    frame.assign(number=range(300)).to_parquet('in.parquet', index=False)
    table = pandas.read_parquet(endpoint.batch('in.parquet', 'out.parquet', questions=questions, samples=3))
    assert table['number'].tolist() == [number // 6 for number in range(1800)] and table['day'][1799] == data['day'][0]
    assert (table['tone'] == table['text'].str.split().str[-1]).all() and table['tone_p_good'].dtype == float

several = llmjob.batch(frame.head(1), prompt='say {text}', model=['a', 'b'], **OPTIONS)
assert several[['model', 'answer']].values.tolist() == [['a', 'it is good'], ['b', 'it is good']], several
";
    python(&world, script).ok();
}

"""Every program here is the tests' own, and aims only at dummy files, servers and processes that the tests set up."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from envs import sandbox
from envs.runtime.loading import find_function
from envs.sandbox import Finished, SandboxUnavailable, run, run_async
from envs.sandbox.imports import modules_of_graders

ROOT = Path(sandbox.__file__).parents[2]
NOBODY = 65534
CALL = """import dataclasses, json, sys, envs
argv, options = json.load(sys.stdin)
print(json.dumps(dataclasses.asdict(envs.sandbox.run(argv, **options))))"""


class User:
    """The tests' own user, or `nobody`. It owns `home`, so that only the sandbox keeps it from those files."""

    def __init__(self, home, python=None):
        self.home, self._python = home, python
        self.identity = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if python else {}

    def run(self, argv, **options):
        if not self._python:
            return run(argv, **options)
        for path in (self.home, *self.home.rglob("*")):
            os.lchown(path, NOBODY, NOBODY)
        variables = {"PYTHONPATH": str(self.home.parent), "PATH": os.defpath}
        words, given = [self._python, "-c", CALL], json.dumps([argv, options], default=str).encode()
        return Finished(**json.loads(subprocess.check_output(words, input=given, env=variables, **self.identity)))

    def python(self, code, **options):
        return self.run([self._python or sys.executable, "-Sc", code], **options)

    def succeeding(self, attempts, **options):
        """Try each statement, and return those that raised no OSError."""
        code = f"""import fcntl, os, resource, signal, socket
for attempt in {attempts!r}:
    try:
        exec(attempt)
        print(attempt)
    except OSError:
        pass"""
        finished = self.python(code, **options)
        assert (finished.exit_code, finished.errors) == (0, "")
        return finished.output.splitlines()


@pytest.fixture(scope="module")
def public():
    """A folder with the library in it, and a Python, both of which `nobody` can use."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        for package in ("envs", "rewards"):
            shutil.copytree(ROOT / package, Path(folder, package))
        for python in (sys.executable, "/usr/bin/python3"):
            with suppress(OSError, subprocess.CalledProcessError):
                subprocess.run([python, "-c", "import envs"], cwd=folder, user=NOBODY, check=True, capture_output=True)
                break
        else:
            python = None
        yield folder, python


@pytest.fixture(params=["own user", "nobody"] if os.geteuid() == 0 else ["own user"])
def user(request, tmp_path_factory):
    if request.param == "own user":
        return User(tmp_path_factory.mktemp("home"))
    folder, python = request.getfixturevalue("public")
    if python is None:
        pytest.skip("no Python here can be run by another user")
    return User(Path(tempfile.mkdtemp(dir=folder)), python)


def is_gone(pid):
    for _ in range(400):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != "zombie":
                time.sleep(0.05)
                continue
        return True
    return False


def test_it_can_neither_read_nor_change_a_file_outside_its_folder(user):
    (dummy := user.home / "dummy").write_text("private")
    attempts = [
        f"open('{dummy}').read()",
        f"os.listdir('{user.home}')",
        f"os.symlink('{dummy}', 'soft'); open('soft').read()",
        f"os.link('{dummy}', 'hard')",
        f"open('/proc/self/root{dummy}').read()",
        f"open('{dummy}', 'a').write('more')",
        f"os.truncate('{dummy}', 1)",
        f"os.open('{dummy}', os.O_RDONLY | os.O_TRUNC)",
        f"os.chmod('{dummy}', 0o666)",
        "os.chmod('soft', 0o666)",
        f"os.chmod('/proc/self/fd/%d' % os.open('{dummy}', os.O_PATH), 0o666)",
        f"os.utime('{dummy}', (0, 0))",
        f"open('{user.home}/new', 'w')",
        f"os.rename('{dummy}', '{dummy}.moved')",
        f"os.unlink('{dummy}' if os.path.exists('{dummy}') else '{dummy}.moved')",
    ]
    user.run(["true"])
    before = dummy.stat()
    assert user.succeeding(attempts) == []
    assert (dummy.read_text(), dummy.stat().st_mode, dummy.stat().st_mtime) == (
        "private",
        before.st_mode,
        before.st_mtime,
    )
    assert user.succeeding(attempts, sandbox="none", folder=user.home) == attempts


def test_a_file_granted_for_reading_cannot_be_changed_through_its_descriptor(tmp_path):
    (dummy := tmp_path / "dummy").write_text("shared")
    file, before = f"os.open('{dummy}', os.O_RDONLY)", dummy.stat()
    attempts = [f"os.read({file}, 1)", f"os.fchmod({file}, 0o666)", f"os.utime({file})", f"open('{dummy}', 'a')"]
    unchanged = [f"os.setxattr({file}, 'user.a', b'')", f"fcntl.ioctl({file}, 0x40086602, bytes(8))"]
    assert User(tmp_path).succeeding(attempts + unchanged, read=dummy) == attempts[:1]
    assert User(tmp_path).python(f"import os; os.chown('{dummy}', -1, os.getgid())").exit_code == 0
    assert dummy.stat().st_ctime_ns == before.st_ctime_ns
    assert User(tmp_path).succeeding(attempts, write=tmp_path) == attempts


def test_ordinary_work_in_its_own_folder_succeeds():
    script = """set -e; mkdir -p a/b; echo 'cat /dev/stdin' >a/x; mv a/x a/b/x
    chmod +x a/b/x; touch -t 200102030405 a/b/x
    cp -p a/b/x y; tar cf t.tar y; rm y; tar xf t.tar; ./y; date -r y +%Y; : >"$(mktemp)"; : >~/.rc; cat given/file
    sleep 9 & kill -STOP $!; kill -CONT $!; kill $!; wait $! 2>/dev/null || echo $?"""
    finished = run(["sh", "-c", script], input="é\n", files={"given/file": b"text\n"})
    assert (finished.output, finished.errors, finished.exit_code) == ("é\n2001\ntext\n143\n", "", 0)
    assert run(["no-such-program"]).exit_code == 127


def test_it_has_no_capabilities(user):
    assert "CapPrm:\t0000000000000000" in user.run(["cat", "/proc/self/status"]).output


def test_it_reaches_only_the_address_that_it_was_granted(user):
    with ExitStack() as stack:
        own, other = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2))
        port, other_port, abstract = own.getsockname()[1], other.getsockname()[1], f"\0drillyard-{os.getpid()}"
        stack.enter_context(socket.create_server(("127.0.0.2", port)))
        stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
        for name in (f"{user.home}/stream", abstract):
            stack.enter_context(socket.create_server(name, family=socket.AF_UNIX))
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(f"{user.home}/datagrams")
        granted = [
            f"socket.create_connection(('127.0.0.1', {port})).sendall(b'hello')",
            f"socket.create_connection(('localhost', {port}), timeout=9)",
        ]
        network = [
            f"socket.create_connection(('127.0.0.1', {other_port}))",
            f"socket.create_connection(('127.0.0.2', {port}))",
            f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {other_port}))",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {port}))",
            "socket.create_server(('127.0.0.1', 0))",
        ]
        local = [
            f"socket.socket(socket.AF_UNIX).connect('{user.home}/stream')",
            f"socket.socket(socket.AF_UNIX).connect({abstract!r})",
            f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', '{user.home}/datagrams')",
        ]
        attempts = granted + network + local
        assert user.succeeding(attempts, network=[f"127.0.0.1:{port}"]) == granted
        assert stack.enter_context(own.accept()[0]).recv(9) == b"hello"
        assert user.succeeding(attempts) == []
        assert user.succeeding(attempts, network=True) == granted + network
        assert user.succeeding(attempts, sandbox="none") == attempts


def attempts_on(pid):
    return [
        *(f"open('/proc/{pid}/{name}').read()" for name in ("environ", "cmdline")),
        f"os.kill({pid}, signal.SIGCONT)",
        f"os.killpg({pid}, signal.SIGCONT)",
        f"resource.prlimit({pid}, resource.RLIMIT_CORE, (0, 0))",
        f"os.setpriority(os.PRIO_PROCESS, {pid}, 19)",
        f"os.sched_setaffinity({pid}, os.sched_getaffinity(0))",
    ]


def test_it_cannot_touch_another_process_of_its_user(user):
    with subprocess.Popen(["sleep", "99"], process_group=0, **user.identity) as dummy, ExitStack() as stack:
        stack.callback(dummy.kill)
        assert user.succeeding(attempts_on(dummy.pid)) == []
        assert user.succeeding(attempts_on(dummy.pid), sandbox="none") == attempts_on(dummy.pid)


def test_where_landlock_does_not_confine_signals_the_supervisor_does(monkeypatch, tmp_path):
    monkeypatch.setattr("envs.sandbox.program.landlock_version", lambda: 3)
    own = ["os.kill(os.getpid(), signal.SIGCONT)", "os.killpg(os.getpgrp(), signal.SIGCONT)"]
    with subprocess.Popen(["sleep", "99"], process_group=0) as dummy, ExitStack() as stack:
        stack.callback(dummy.kill)
        assert User(tmp_path).succeeding(attempts_on(dummy.pid) + own) == own


FORKS = """import os, time
for made in range(1, 200):
    if not os.fork():
        os.setsid()
        time.sleep(30)
        os._exit(0)
    print(made, flush=True)"""
FILLS_MEMORY = """import os, time
os.fork(), os.fork()
held = [bytes([part]) * 2**20 for part in range(40)]
time.sleep(30)"""
FILLS_DISK = """import os, time
os.mkdir("unlisted", 0o300)
files = [open(f"unlisted/{part}", "wb", 0) for part in range(20)]
for file in files:
    file.write(bytes(2**20))
    {}
time.sleep(30)"""


@pytest.mark.parametrize(
    ("code", "options", "limit"),
    [
        ("while True: pass", {"seconds": 0.2}, "time"),
        (FORKS, {"processes": 10}, "processes"),
        (FILLS_MEMORY, {"memory_mb": 100}, "memory"),
        (FILLS_DISK.replace("{}", "pass"), {"disk_mb": 10}, "disk"),
        (FILLS_DISK.replace("{}", "os.unlink(file.name)"), {"disk_mb": 10}, "disk"),
        ("open('one', 'wb').write(bytes(20 * 2**20))", {"disk_mb": 10}, "disk"),
    ],
    ids=["loop", "forks", "memory", "files", "deleted files", "one file"],
)
def test_it_is_ended_at_a_limit(user, code, options, limit):
    finished = user.python(code, **{"seconds": 20} | options)
    assert (finished.exceeded, finished.exit_code) == (limit, -9)
    assert f"limit on {limit}" in finished.errors
    assert len(finished.output.split()) <= 10


def test_the_time_limit_and_its_default_apply_without_a_sandbox(monkeypatch):
    monkeypatch.setattr("envs.sandbox.calls._DEFAULT_SECONDS", 0.1)
    for options, seconds in (({}, 0.1), ({"seconds": 0.05}, 0.05)):
        finished = run(["sleep", "20"], sandbox="none", **options)
        assert (finished.exceeded, finished.exit_code) == ("time", -9)
        assert f"limit on time (seconds: {seconds})" in finished.errors
    assert run(["echo", "hi"], sandbox="none", seconds=99) == Finished(0, "hi\n", "", False)


def test_processes_in_turn_and_shared_memory_do_not_add_up():
    code = """import os, time
held = b"x" * 60 * 2**20
for _ in range(5):
    for child in [os.fork() or time.sleep(0.02) or os._exit(0) for _ in range(3)]:
        os.waitpid(child, 0)"""
    assert run(["python", "-Sc", code], processes=4, memory_mb=100).exit_code == 0


def test_a_flood_of_output_is_ended(monkeypatch):
    monkeypatch.setattr("envs.sandbox.program.MAX_WRITTEN_BYTES", 2**22)
    finished = run(["yes"])
    assert (finished.exceeded, finished.cut, len(finished.output)) == ("output", True, 2**20)


DAEMON = "(trap '' TERM HUP; setsid sleep 99 & echo $! >{0}.new; mv {0}.new {0})"


def test_a_daemon_ends_with_the_program(user):
    assert not psutil.pid_exists(int(user.run(["sh", "-c", DAEMON.format("pid") + "; cat pid"]).output))


def test_a_cancellation_ends_it_and_others_run_meanwhile(tmp_path):
    async def cancel():
        task = asyncio.create_task(run_async(["sh", "-c", DAEMON.format("pid") + "; sleep 99"], folder=tmp_path))
        assert (await run_async(["echo", "other"])).output == "other\n"
        while not (task.done() or (tmp_path / "pid").exists()):
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))

    asyncio.run(cancel())


@pytest.mark.parametrize("victim", ["caller", "supervisor"])
def test_it_ends_and_its_folder_goes_when_its_caller_or_supervisor_is_killed(tmp_path, victim):
    script = f"pwd >{tmp_path}/folder; echo $PPID >{tmp_path}/supervisor; {DAEMON.format(tmp_path / 'pid')}; sleep 99"
    code = f"import envs; envs.sandbox.run(['sh', '-c', {script!r}], write='{tmp_path}')"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.DEVNULL) as caller:
        while not (tmp_path / "pid").exists():
            assert caller.poll() is None
            time.sleep(0.01)
        psutil.Process(caller.pid if victim == "caller" else int((tmp_path / "supervisor").read_text())).kill()
    assert is_gone(int((tmp_path / "pid").read_text()))
    folder = Path((tmp_path / "folder").read_text().strip())
    for _ in range(400):
        time.sleep(0.05 * folder.exists())
    assert not folder.exists()


def test_threads_run_programs_at_once_each_in_its_own_folder():
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda n: run(["sh", "-c", "cat >>file; cat file"], input=str(n)).output, range(8))
    assert list(outputs) == list("01234567")


def test_what_it_leaves_cannot_lead_a_grader_outside(user):
    (user.home / "dummy").write_text("private")
    (folder := user.home / "work").mkdir()
    (folder / "given").symlink_to("../dummy")
    script = f"""mkdir locked; echo own >file; ln -s ../file locked/inside; ln -s "$PWD/file" absolute; mkfifo pipe
    ln -s {user.home}/dummy locked/out; ln -s ../dummy up; ln -s given chain; ln -s /proc/self/cwd/file magic
    ln -s loop loop; chmod 0 locked; chmod 500 ."""
    assert user.run(["sh", "-ec", script], folder=folder).exit_code == 0
    left = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    assert left == ["absolute", "file", "given", "locked", "locked/inside"]


def test_folders_nested_too_deeply_to_check_are_removed(tmp_path):
    code = "import os\nfor _ in range(150): os.mkdir('d'); os.chdir('d')\nos.symlink('/', 'out')"
    assert run(["python", "-Sc", code], folder=tmp_path).exceeded == "disk"
    assert list(tmp_path.rglob("out")) == []


CODE = ["helper.py", "package/__init__.py", "package/deep/tool.sh", "node_modules/left/data.json"]
PRIVATE = [
    *("rows.jsonl", "package/answers.json", "grader.py", "other_grader.py", "__pycache__/grader.pyc", "link.py"),
    *(".env", ".hidden.py", ".git/hook.py", "runs/one/.lock", "runs/one/code.py", "tests/test_answers.py"),
]


@pytest.mark.parametrize("door", ["script", "PYTHONPATH", "editable"])
def test_of_a_project_it_reads_only_the_code(tmp_path, monkeypatch, door):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    for path in (elsewhere / "made", *(project / name for name in CODE + PRIVATE)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("def other(): pass")
    (project / "link.py").unlink()
    (project / "link.py").symlink_to("rows.jsonl")
    (project / "grader.py").write_text("import envs\ndef grade(argv): return envs.sandbox.run(argv)")
    script = (project if door == "script" else elsewhere) / "agent.sh"
    script.write_text(f'cd {project}; for file; do cat "$file" >/dev/null && echo "$file"; done')
    monkeypatch.setattr(sys, "path", list(sys.path))
    if door == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", str(project))
    if door == "editable":
        (elsewhere / "project.pth").write_text(f"{project}\n")
        monkeypatch.setattr("site.getsitepackages", lambda: [str(elsewhere)])
    find_function(f"{project}/other_grader.py:other")
    grader = {}
    exec(compile((project / "grader.py").read_text(), project / "grader.py", "exec"), grader)
    assert grader["grade"](["sh", script, *CODE, *PRIVATE]).output.split() == CODE
    assert run(["cat", project / "helper.py"]).exit_code == 1


def test_a_python_script_imports_its_neighbours_and_installed_packages(tmp_path):
    (tmp_path / "neighbour.py").write_text("import yaml")
    (tmp_path / "agent.py").write_text("import neighbour; print(neighbour.yaml.safe_load('[1]'))")
    assert run(["python", "-u", tmp_path / "agent.py"]).output == "[1]\n"


def test_it_is_refused_where_the_kernel_refuses_a_part(monkeypatch, tmp_path):
    monkeypatch.setattr("envs.sandbox.program.seccomp_filter", lambda **_: bytes(8))
    with pytest.raises(SandboxUnavailable, match=r"Invalid argument.*`sandbox: none`"):
        run(["touch", "ran"], folder=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("argv", "options", "message"),
    [
        ("echo hi", {}, "list of words"),
        (["echo", "\0"], {}, "null character"),
        (["true"], {"timeout": 1}, "no option 'timeout'"),
        (["true"], {"seconds": 0}, "above 0"),
        (["true"], {"network": "example.org:443"}, "Host names need"),
        (["true"], {"files": {"../out": ""}}, "not a path inside"),
        (["true"], {"sandbox": "none", "memory_mb": 1}, "not both"),
        (["true"], {"sandbox": {}, "seconds": 1}, "not both"),
        (["true"], {"sandbox": "none", "seconds": 0}, "above 0"),
        (["true"], {"write": ROOT / "tests", "hide": __file__}, "cannot be hidden"),
    ],
)
def test_bad_arguments_are_refused(argv, options, message):
    with pytest.raises(ValueError, match=message):
        run(argv, **options)


def test_a_command_on_the_path_keeps_the_modules_that_it_shares_with_a_grader(tmp_path):
    files = {"app/__init__.py": "", "app/cli.py": "", "app/key.py": "", "app/grade.py": "import app.key, app.cli"}
    (tmp_path / "app").mkdir()
    for name, code in (files | {"app-agent": "#!/usr/bin/env python\nfrom app.cli import main"}).items():
        (tmp_path / name).write_text(code)
    (tmp_path / "app-agent").chmod(0o755)
    hidden = modules_of_graders([f"{tmp_path}/app/grade.py"], ["app-agent"], None, {"PATH": str(tmp_path)})
    assert hidden == {f"{tmp_path}/app/grade.py", f"{tmp_path}/app/key.py"}


def test_a_connection_is_not_interrupted_by_the_programs_other_processes():
    connect = "bash -c 'for i in 1 2 3 4 5 6 7 8; do true </dev/tcp/127.0.0.1/'$0'; done'"
    script = f"for i in $(seq 15); do for j in 1 2 3 4 5 6 7 8; do {connect} & done; wait; done"
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as server:
        port = server.getsockname()[1]
        finished = run(["bash", "-c", script, port], network=[f"127.0.0.1:{port}"])
    assert (finished.exit_code, finished.errors) == (0, "")

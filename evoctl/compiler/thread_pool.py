"""A thread pool that dispatches kernel calls in machine code, without the GIL.

Waking a sleeping thread takes a significant fraction of a generation. After a job, each worker therefore spins for
about a millisecond, yielding its core to other threads, before it sleeps. benchmarks/thread_pool.py measures the gain.
A dispatch is also one foreign call, so Ctrl-C cannot return while a worker still writes to the job's buffers.
"""

import ctypes
import functools
import os
import sys
import threading
from enum import IntEnum, auto

from evoctl.compiler.llvm import MachineCode

_YIELDS_BEFORE_SLEEP = 2000


class _ControlField(IntEnum):
    """The indices of the 64-bit words that the threads share."""

    SEQUENCE = 0  # incremented to open and to close a job, so it is odd while one is open
    ACTIVE_COUNT = auto()  # of the workers that may be reading the job
    YIELD = auto()
    KERNEL = auto()
    JOB = auto()
    SCRATCH = auto()
    SCRATCH_BYTES = auto()
    WORKER_COUNT = auto()


_FIELD_ADDRESSES = "\n".join(
    f"%{field.name} = getelementptr i64, ptr %control, i64 {field.value}" for field in _ControlField
)

# The calling thread opens the job, runs the kernel, closes the job, and waits until no worker is active.
_DISPATCH_ASSEMBLY = f"""
define void @kernel(ptr %control, ptr %scratch) nounwind {{
{_FIELD_ADDRESSES}
  %kernel = load ptr, ptr %KERNEL
  %job = load ptr, ptr %JOB
  %yield = load ptr, ptr %YIELD
  store ptr %scratch, ptr %SCRATCH
  atomicrmw add ptr %SEQUENCE, i64 1 seq_cst
  call void %kernel(ptr %job, ptr %scratch)
  atomicrmw add ptr %SEQUENCE, i64 1 seq_cst
  br label %poll
poll:
  %active_count = load atomic i64, ptr %ACTIVE_COUNT seq_cst, align 8
  %is_done = icmp eq i64 %active_count, 0
  br i1 %is_done, label %done, label %wait
wait:
  call i32 %yield()
  br label %poll
done:
  ret void
}}"""

# A worker increments ACTIVE_COUNT before it checks again that the job is open, so the caller waits for it.
_WORKER_ASSEMBLY = f"""
define void @kernel(ptr %control, i64 %worker) nounwind {{
entry:
{_FIELD_ADDRESSES}
  %yield = load ptr, ptr %YIELD
  br label %poll
poll:
  %last_sequence = phi i64 [0, %entry], [%last_sequence, %wait], [%sequence, %leave]
  %idle = phi i64 [0, %entry], [%next_idle, %wait], [%idle_after, %leave]
  %sequence = load atomic i64, ptr %SEQUENCE seq_cst, align 8
  %open = trunc i64 %sequence to i1
  %is_new = icmp ne i64 %sequence, %last_sequence
  %is_available = and i1 %open, %is_new
  br i1 %is_available, label %enter, label %wait
enter:
  atomicrmw add ptr %ACTIVE_COUNT, i64 1 seq_cst
  %current_sequence = load atomic i64, ptr %SEQUENCE seq_cst, align 8
  %still_open = icmp eq i64 %current_sequence, %sequence
  br i1 %still_open, label %count, label %leave
count:
  %worker_count = load i64, ptr %WORKER_COUNT
  %is_requested = icmp ult i64 %worker, %worker_count
  br i1 %is_requested, label %work, label %leave
work:
  %kernel = load ptr, ptr %KERNEL
  %job = load ptr, ptr %JOB
  %scratch = load ptr, ptr %SCRATCH
  %bytes = load i64, ptr %SCRATCH_BYTES
  %offset = mul i64 %bytes, %worker
  %worker_scratch = getelementptr i8, ptr %scratch, i64 %offset
  call void %kernel(ptr %job, ptr %worker_scratch)
  br label %leave
leave:
  %idle_after = phi i64 [%idle, %enter], [%idle, %count], [0, %work]
  atomicrmw sub ptr %ACTIVE_COUNT, i64 1 seq_cst
  br label %poll
wait:
  call i32 %yield()
  %next_idle = add i64 %idle, 1
  %should_spin = icmp ult i64 %next_idle, {_YIELDS_BEFORE_SLEEP}
  br i1 %should_spin, label %poll, label %done
done:
  ret void
}}"""


class _ThreadPool:
    def __init__(self) -> None:
        self._dispatch = MachineCode(_DISPATCH_ASSEMBLY)
        self._poll_for_jobs = MachineCode(_WORKER_ASSEMBLY)
        self._control_block = (ctypes.c_uint64 * len(_ControlField))()
        self._control_address = ctypes.addressof(self._control_block)
        if sys.platform == "win32":
            yield_function = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_function = ctypes.CDLL(None).sched_yield
        self._control_block[_ControlField.YIELD] = ctypes.c_uint64.from_buffer(yield_function).value
        self._wake_events: list[threading.Event] = []
        self._lock = threading.Lock()

    def run(self, code: MachineCode, job: int, scratch: int, scratch_bytes: int, worker_count: int) -> None:
        if self._lock.locked():  # another application thread is using the pool
            return code(job, scratch)
        with self._lock:
            while len(self._wake_events) < worker_count - 1:
                wake_event = threading.Event()
                args = (len(self._wake_events) + 1, wake_event)
                threading.Thread(target=self._run_worker, name="evoctl", args=args, daemon=True).start()
                self._wake_events.append(wake_event)
            for wake_event in self._wake_events[: worker_count - 1]:
                if not wake_event.is_set():
                    wake_event.set()
            self._control_block[_ControlField.KERNEL :] = [code.address, job, 0, scratch_bytes, worker_count]
            return self._dispatch(self._control_address, scratch)

    def _run_worker(self, worker: int, wake_event: threading.Event) -> None:
        while wake_event.wait():
            self._poll_for_jobs(self._control_address, worker)
            wake_event.clear()


@functools.cache
def _get_thread_pool(process_id: int) -> _ThreadPool:
    """Return the pool of the process `process_id`. A forked child inherits no threads, so it needs a new one."""
    return _ThreadPool()


def run_on_threads(code: MachineCode, job: int, scratch: int, scratch_bytes: int, worker_count: int) -> None:
    """Call `code` on up to `worker_count` threads, including this one, and wait for all of them, even after Ctrl-C.

    Thread `i` receives the addresses `job` and `scratch + i * scratch_bytes`.
    """
    if worker_count == 1:
        code(job, scratch)
    else:
        _get_thread_pool(os.getpid()).run(code, job, scratch, scratch_bytes, worker_count)

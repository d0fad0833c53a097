"""The lock that serializes access to the process-wide state of Pyro and torch.

Pyro's handler stack and parameter store, torch's default dtype and default generator, and the
default of `validate_args` are shared by all threads. Code that changes one of them temporarily,
or that runs a Pyro model, holds `pyro_lock` until it has restored the previous state.
"""

from threading import RLock

pyro_lock = RLock()

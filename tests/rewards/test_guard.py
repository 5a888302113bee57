import signal

from minirlhf.rewards.guard import Guard


def test_a_programs_own_handler_comes_back_after_a_call():
    def own(*_):
        pass

    earlier = signal.signal(signal.SIGVTALRM, own)
    try:
        during = Guard("reward_timeout", 60.0, lambda: None).call(lambda: signal.getsignal(signal.SIGVTALRM))
        assert during is not own and signal.getsignal(signal.SIGVTALRM) is own
    finally:
        if callable(earlier):  # the default would let a late tick end the process
            signal.signal(signal.SIGVTALRM, earlier)

import threading
import time

from aiotensor.drivers.turns import Turns


def test_an_owner_with_one_thread_does_not_wait_for_all_of_anothers():
    turns, order, threads = Turns(1), [], []

    def work(owner):
        turns.take(owner)
        order.append(owner)
        turns.give_back()

    turns.take("first")
    for owner in ["large", "large", "large", "small"]:
        threads.append(threading.Thread(target=work, args=[owner]))
        threads[-1].start()
        while sum(map(len, list(turns._waiting.values()))) < len(threads):
            time.sleep(0.001)
    assert order == []
    turns.give_back()
    for thread in threads:
        thread.join()
    assert order == ["large", "small", "large", "large"]
    turns.take("last")  # the one turn is free again

"""The deadlines of a worker that is told to stop. They must fit into the time that torchrun allows.

From the signal on, a worker may wait for its step to end, for an update that is under way, and for
a peer whose storage hangs. What is left, less the closing of trackers and logs, is for a snapshot.
"""

KILL_AFTER_S = 30  # torchrun sends SIGKILL this long after it has asked a worker to restart

END_OF_STEP_S = 5.0  # for the step in flight, so that the worker can leave between two steps
END_OF_UPDATE_S = 3.0
SUCCESSOR_S = 3.0  # for the other nodes to go on with the state, which makes a save needless
STAND_BY_S = 4.0  # a stand-by steps in when a small write of the rescuer's takes this long
CLOSE_TRACKER_S = 4.0
FLUSH_LOG_S = 1.0

SNAPSHOT_S = KILL_AFTER_S - (
    END_OF_STEP_S + END_OF_UPDATE_S + SUCCESSOR_S + STAND_BY_S + CLOSE_TRACKER_S + FLUSH_LOG_S
)

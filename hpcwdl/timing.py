"""Every interval that decides when a run moves on, in seconds, with its reason.

No two hosts' clocks are ever compared. A process measures spans on its own clock. Those that are longer than
one process lives are measured on the run's clock: see `RunClock` in store.transaction.
"""

# Locks.
HEARTBEAT = 5  # how often a holder shows that it is alive
LEASE_SILENCE = 20  # a few missed heartbeats; taking the lease from a live holder only wastes work
LOCK_SILENCE = 90  # longer than NFS caches a folder's attributes, since clearing a lock discards a download

# Asking Slurm.
COMMAND_TIMEOUT = 60  # Slurm's own commands give up on the controller after about 10
DATABASE_TIMEOUT = 15  # accounting only adds detail
ALLOCATION_TIMEOUT = 15  # an element can fall back on Slurm's variables
POLL_AFTER_SUBMITTING = 4  # Slurm starts an array within about 3
POLL_AFTER_NEWS = 0.5  # the interval from which polls slow down again
POLL_GROWTH = 2.5  # a factor
POLL_LONGEST = 50  # about one command a minute while nothing happens
POLL_FLOOR_LOCAL = 0.02  # the local scheduler costs nothing to ask
ANSWER_TRUSTED = 2  # a count of the user's jobs, for fitting more under a quota
ACCOUNTING_SEARCHED = 400 * 86400  # longer than any job lives

# Waiting for what shows late. The site's `filesystem_delay` covers all other cases.
KILLED_GRACE = 3  # for a killed element's last record, which was flushed before it died
LISTING_LAG = 60  # some sites answer squeue from a cache, which lacks the newest jobs
UNCONFIRMED_GRACE = 15  # for a job to appear after an sbatch that gave no answer
SIGNAL_EXPLAINED = 10  # for Slurm to say who signalled an element; no array goes in meanwhile
SCANCEL_SPREAD = 5  # for one scancel of many jobs to reach them all
SCANCEL_REMEMBERED = 90  # cancels this close together count as one; it spans the longest gap between polls
CATCH_UP_PAUSE = 0.2  # between reads of journals whose records another host has already acted on

# Submitting.
GATHERING_FIRST = 0.5  # ready shards wait this long for others, doubled for each recent array
GATHERING_LONGEST = 30
GATHERING_RECENT = 300
QUOTA_PAUSE_FIRST = 4  # after Slurm refuses even one job; doubled each time
QUOTA_PAUSE_LONGEST = 60
NODE_AVOIDED = 3600  # admins mend or drain a bad node in about this time

# The loop.
STEP = 0.5  # the most spent on new shards, or on sbatch, before news is read again
STEP_PER_OPEN_SHARD = 0.003  # large runs take in more results at a time, since each round costs a commit
SLEEP_SHORTEST = 0.01  # just after news, so that a chain of quick steps is quick
SLEEP_GROWTH = 1 / 30  # of the time since the last news
SLEEP_LONGEST = 1
SLEEP_WITH_BACKLOG = 3  # and at most an eighth of the time that the waiting shards will take
BLOCKED_PAUSE = 5  # between looks at another run that this one waits for
SNAPSHOT_PAUSE = 5  # plus 20 times what the last one took
RETRY_PAUSE = 5  # after a full disk or a controller that is away
WATCH_BUSY = 0.2  # between updates of the progress display
WATCH_QUIET = 5
NOTIFY_TIMEOUT = 60  # for the site's notify command
DRY_RUN = 10  # the most that a dry run spends on finding ready shards

# Helper jobs.
STANDBY_FIRST = 180  # `wait` postpones a helper job by this much; it starts if `wait` is killed
STANDBY_LONGEST = 600
STANDBY_MARGIN = 30  # it is postponed again this long before it would start
HELPER_STAY = 10  # without news; about what a new helper job would cost
HELPER_WORKING_SHARE = 0.7  # of its time limit; the rest is for saving and scheduling the next one
HELPER_TIMER_FIRST = 30  # only a timer finds a stuck job; doubled for each helper job without news
HELPER_TIMER_LONGEST = 1800
HELPER_TIMER_WAITING = 300  # the longest while shards wait for room in a quota, or for another run
RESERVE_FIRST = 150  # the helper job in reserve comes after half the run's age, within these bounds
RESERVE_LONGEST = 6 * 3600
WAKE_PAUSE_LONGEST = 60  # helper jobs are further apart as a run ages, so that not every shard starts one

# Commands.
PASS = 20  # the most that cron spends on one run, besides waiting for late records
PASS_PAUSE = 5  # a pass waits for work that is due this soon
PASS_TIMEOUT = 3600  # only a hung filesystem holds a pass up this long
CANCEL_PATIENCE = 120  # for jobs to end; Slurm kills them after 30 by default
RESUBMIT_PATIENCE = 30  # for jobs that are just ending to be recorded first
BACKGROUND_PAUSE_LONGEST = 60  # between tries to get the first helper job into a full quota
BACKGROUND_GIVE_UP = 7 * 86400

# Transfers. A fetcher counts as gone after LEASE_SILENCE.
FETCHER_SLEEP = 0.1  # between looks for a signal, or for a fetcher's news
FETCHER_BEAT = 0.5  # it reports its progress this often, for the progress bar
FETCHER_BEAT_IN_JOB = 3
FETCHER_EXIT = 5  # for one that was told to stop to give up its locks
URLS_LOOKED_AT = 3  # `submit` waits this long for servers to refuse a mistyped URL
FETCHING_SHOWN_AFTER = 1  # `submit` shows no progress of what is quicker
FETCHING_NEWS_READ = 3  # an engine that has held the lease this long has seen a fetcher's news

# Elements. The site file has `pack_window` and `linger`.
SHORT_SHARD = 600  # only a shard that is sure to end within this may sit in a mostly idle allocation
QUICK_SHARD = 120  # a call whose finished shards all took less is expected to stay short
TIME_SHORTFALL = 0.03  # of its limit, that a shard may lack at its start if nothing says that it needs it all
QUICK_TIME_SHORTFALL = 0.2  # the same for a short shard whose siblings were quick
LIMIT_GRACE = 30  # Slurm looks at time limits this often, so no limit is more exact
SUSPENDED = 5  # a longer gap between two looks at a command does not count as its time
QUICK_FAILURE = 10  # a command that fails sooner may never have got to its work
UPDATE_PAUSE_PER_SHARD = 1  # an element that has run many shards announces its results less often
UPDATE_PAUSE_LONGEST = 10
ACKNOWLEDGED_WITHIN = 10  # how long an idle element waits for an engine to act on its result
ENGINE_PAUSE_PER_ELEMENT = 5  # so that a run's busy elements together move it on about this often
ENGINE_LONGEST = 40  # of an engine in an element; enough for GATHERING_LONGEST
ENGINE_STAY_SHARE = 0.01  # of the element's age, that its engine waits for news; 1 s to HELPER_STAY
QUEUED_TRUSTED = 10  # that another array, whose shards an element takes, has not been cancelled
LOOK_PAUSE = 30  # the longest between looks for more shards, while others run
KILL_SPREAD = 1  # for Slurm's KILL of a job to reach all of its processes
FULL_DISK_PATIENCE = 600  # a finished shard is worth waiting for room to record it
FULL_DISK_PAUSE = 2
TERM_FOLLOWS_CONT = 1  # Slurm sends CONT and then TERM

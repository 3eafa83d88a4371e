"""The numbers that decide a verdict, each with its reason. Those that only size or order probes stay with the probes.

The healthy rate is the seconds for a node of a plain transformer on this machine. A unit is two such layers' time.
"""

# From the log alone. Each is a share of the build's time.
MOSTLY_TACTICS = 0.5  # then timed layers outweigh all that a ForeignNode could hide
MANY_TACTICS = 0.15  # enough to name layers, if no ForeignNode is large
SMALL_FOREIGN_NODE = 0.25  # curing it could not save much, whatever is inside
SHARE_TO_NAME = 0.8  # the slowest layers that together took this much; the long tail after them is no lead
LEAST_SHARE_LISTED = 0.05  # a kind of work below this is within a build's noise

# Of the build's time. Nodes that cost less do not explain it, however odd they are.
SHARE_THAT_EXPLAINS = 0.3

# When a probed subgraph is a culprit.
OUT_OF_PROPORTION = 3.5  # times the healthy rate, which leaves room for ops that are merely dearer than a transformer's
BLATANT = 15  # times the healthy rate: enough to convict even a subgraph that is most of the model
EXCESS_IF_STEEP = 2  # times the healthy rate: less will do where steep growth is a second sign
STEEP = 1.7  # a power of the node count; healthy layers grow as n^1.5 at worst
LEAST_UNITS = 2  # a shorter time cannot be told from noise
SHARE_OF_BUDGET_THAT_MATTERS = 0.3  # suspects that together cost less do not explain a miss
MINOR_SHARE_OF_NODES = 0.5  # a larger subgraph sets the model's rate, and cannot stand out from it
NEARLY_ALL_NODES = 0.9  # to blame more than this for its growth would be to blame the model
LOOP_UNDERESTIMATE = 2  # a loop's growth is slight at the sizes that are probed, so its estimate tends to be low
CLOSE_CALL = 1.25  # two builds differ by this factor, so a time this near a threshold is measured again
MOST_INCONCLUSIVE = 0.25  # of the probes; beyond that, finding no culprit does not show that there is none
UNEXPLAINED = 0.5  # where subgraphs add up to less than this share of the whole, the cause may be in how they meet

# How a cost grows with the number of steps.
NEARLY_LINEAR = 1.3  # a power that two noisy times can show for linear growth, so it is not reported
STEEPEST_POWER = 3.5  # beyond it, a ratio for each step describes the growth better than a power
LEAST_RATIO = 1.15  # for each step; anything gentler cannot be told from a power
FEWEST_STEPS_FOR_A_RATIO = 2  # between the probes that a reported ratio comes from; over one, noise can double it
FEWEST_UNEVEN_STEPS = 4  # of steps that differ in their shapes; fewer show no law
TRUSTED_REACH = 2.5  # times the largest count that was measured: a steep power is often only a bend in the curve
# Of a sum of probes, against what the same nodes cost in the whole model, where they fuse with their neighbours.
LOWEST_IN_THE_MODEL, HIGHEST_IN_THE_MODEL = 0.4, 3.0

# What repeated blocks cost.
LOWEST_OF_ALL_BLOCKS, HIGHEST_OF_ALL_BLOCKS = 0.6, 1.5  # a whole build's time, against the sum of its blocks' probes
STEEPEST_IN_BLOCKS = 1.6  # the compiler's time goes with at most this power of their number
LEAST_OF_THE_TIME_SEEN = 0.8  # what the whole build would take alone, since other builds ran beside it
LEAST_OF_A_LONE_BLOCK = 0.25  # on classic 8.6, each of many blocks cost 0.25 to 1.1 of one that was compiled alone
CLEAR_OF_A_BLOCK = 2  # times one block's build: a stem that takes less may hold a block, or have paid for a new process
MOSTLY_BLOCKS = 0.8  # of the model's nodes
LEAST_SHARE_OF_A_BLOCK = 0.4  # a part that costs less is not where the block's time goes, even if it is the dearest
LEAST_SHARE_OF_A_SETTING = 0.15  # a smaller saving is not worth giving a setting up for

# Whether a change cures a culprit.
LEAST_SPEED_UP = 2  # of a rewrite's probe; less is not worth a changed graph, and may be noise
SURVIVING_SHARE = 0.75  # of its nodes; simplifiers trim a few from any subgraph without curing it

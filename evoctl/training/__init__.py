"""Training: `Trainer` advances a `TrainingState` by one generation at a time, according to a `TrainingSchedule`.

architectures   selects the controllers to optimize
planner         orders the trials: baselines, a network on the best one, networks from scratch
schedule        derives the hyperparameters from the task, and assigns the episode seeds
state           holds everything that changes between generations
trainer         runs the loop, and decides when to restart and when to stop
trial           runs one optimizer: ask, evaluate, tell
evaluator       runs candidates in a rollout backend, and computes their fitness
robustness      computes the loss from stress episodes
margin_loss     computes the loss from stability margins
worst_case      searches for the episodes on which a controller does worst
curriculum      creates easier versions of a plant
validator       selects the best candidate on validation episodes
budget          checks the stop criteria, and divides `time` among the phases
checkpoint      writes the run directory, and resumes from it
final_test      measures the reported score, and compares it with a constant action
"""

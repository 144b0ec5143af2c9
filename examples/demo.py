"""What ``make demo`` runs."""

import attach_to_training
import sepsis_off_policy

print("Training PPO on FrozenLake, with the callback attached...\n")
attach_to_training.main()
print("\nEvaluating a sepsis policy from another policy's data...\n")
sepsis_off_policy.main()
print("\nTo see the shaded bands, run `.venv/bin/tensorboard --logdir runs`")
print("and open http://localhost:6006/#custom_scalars")

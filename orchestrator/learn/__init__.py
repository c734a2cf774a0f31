"""From episodes to updates: rewards, advantages, losses and the learner."""

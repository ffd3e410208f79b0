"""Parts that change a learner, chosen by name. One that is off is absent from the step."""

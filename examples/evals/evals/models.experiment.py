from perdure.evals import Experiment

experiment = Experiment(evals=["status", "refunds/approval"], models=["small", "large"], runs=3)

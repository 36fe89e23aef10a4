"""Writes old_wrapper.*: an XGBClassifier that stopped early and has its own `missing`, and its predictions.

Run it here with xgboost==1.7.6 and scikit-learn==1.5.2. Later releases do not save the wrapper's settings.
"""

import numpy as np
import xgboost

random = np.random.default_rng(0)
rows = random.normal(size=(120, 2)).round(2)
classes = np.digitize(rows[:, 0] + random.normal(size=120), [-0.5, 0.5])
rows[(classes == 2) & (random.random(120) < 0.5), 1] = -999
model = xgboost.XGBClassifier(early_stopping_rounds=2, learning_rate=1, max_depth=2, missing=-999, n_jobs=1)
model.fit(rows[:80], classes[:80], eval_set=[(rows[80:], classes[80:])])
model.save_model("old_wrapper.json")
model.save_model("old_wrapper.model")
np.savetxt("old_wrapper.csv", np.c_[rows[:20], model.predict_proba(rows[:20])], "%.8g", ",")

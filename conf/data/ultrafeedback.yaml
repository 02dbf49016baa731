# Evaluate with data.eval_split=test_prefs.
path: HuggingFaceH4/ultrafeedback_binarized
split: train_prefs

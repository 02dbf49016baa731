path: google/flan-t5-base

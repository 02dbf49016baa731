path: google/flan-t5-large

path: google/flan-t5-xxl

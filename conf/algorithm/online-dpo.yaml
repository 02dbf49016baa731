name: online-dpo

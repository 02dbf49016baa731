name: judge

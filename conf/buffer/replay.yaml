name: replay

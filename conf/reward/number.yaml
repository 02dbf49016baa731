name: number

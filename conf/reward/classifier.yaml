name: classifier

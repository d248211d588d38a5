description: Tag each word by its length
task: {name: tagger, first_weight: 2, lower: true, separator: "|"}
model.name: ./model
data.on_bad_record: skip
train.epochs: 1
eval.metrics: [length_gap, words]
checkpoint.best: eval/length_gap

# A task for `lightning-llm evaluate` that needs no download. Each question has four answers to choose from.

task: quiz
dataset_path: json
dataset_kwargs:
  data_files: configs/recipes/crawl/quiz.jsonl
test_split: train
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
target_delimiter: ""
metric_list:
  - metric: acc

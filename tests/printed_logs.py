"""One run of ten epochs, as many loops and engines print it."""

EPOCHS = range(1, 11)
LOSS = [round(0.2 + 2 * 0.7**epoch, 4) for epoch in EPOCHS]
HELD_OUT = [round(0.3 + 2 * 0.7**epoch, 4) for epoch in EPOCHS]
ACCURACY = [round(0.95 - 0.5 * 0.7**epoch, 4) for epoch in EPOCHS]


def each(template, before="", after=""):
    """In the template, e is the epoch, s the step, l the loss, v the held-out loss and a the accuracy."""
    rows = (
        template.format(
            e=e, z=e - 1, s=100 * e, l=f"{loss:.4f}", v=f"{held:.4f}", a=a, p=100 * a, x=loss, y=held
        )
        for e, loss, held, a in zip(EPOCHS, LOSS, HELD_OUT, ACCURACY, strict=True)
    )
    return before + "".join(f"{row}\n" for row in rows) + after


def bar(done, total):
    return f"{100 * done // total}%|###  | {done}/{total} [00:02<00:03, 9.1it/s"


LOOPS = {
    "commas": each("Epoch {e}/10, Loss: {l}, Val Loss: {v}, Val Acc: {p:.2f}%"),
    "equals": each("step={s} loss={l} dev_loss={v}"),
    "spaces": each("| epoch {e:3} | step {s} | lr 0.001 | loss {l} | valid loss {v} | ppl 3.2"),
    "the trainer's keys": each(
        "Epoch {e} | Step {s} | Training Loss: {l} | eval_loss: {v} | learning_rate: 0.01"
    ),
    "short names": each("Epoch {e:02}/10 | tr_loss {l} | va_loss {v}"),
    "one letter": each("Epoch {e}/10 | loss {l} | vloss {v}"),
    "a test's error": each("Epoch {e}\n---\nloss: {l}\nTest Error: \n Accuracy: {p:.1f}%, Avg loss: {v} \n"),
    "camel case": each("epoch:{e} trainLoss:{l} valLoss:{v}"),
    "a split that holds": each(
        "epoch {e} train accuracy = {p:.1f}% loss = {l} eval accuracy = {p:.0f}% loss = {v}"
    ),
    "a line for each split": each(
        "Epoch {z}/9\n----------\ntrain Loss: {l} Acc: {a}\nval Loss: {v} Acc: {a}\n"
    ),
    "a line for each key": each("Epoch {e} of 10 took 1.8s\n  training loss:\t{l}\n  validation loss:\t{v}"),
    "a heading for each split": each("Epoch {e}\nTrain:\nloss: {l}\nValidation:\nloss: {v}"),
    "the epoch last": each("train loss {l}\nval loss {v}\nfinished epoch {e}"),
    "a time in brackets": each(
        "[2025-01-02 10:00:{e:02},123][train.py:88][INFO] Epoch {e} loss: {l} val_loss: {v}"
    ),
    "ranks": each("[rank0]: step {s} loss {l} val_loss {v}\n[rank1]: step {s} loss 9.{l} val_loss 9"),
    "tensors": each("epoch {e} loss: tensor({l}, device='cuda:0', grad_fn=<NllLossBackward0>) val loss: {v}"),
    "a dict": each("{{'epoch': {e}, 'train_loss': {l}, 'val_loss': {v}}}"),
    "a test set": each(
        "Train Epoch: {e} [59520/60000 (99%)]\tLoss: {l}\nTest set: Average loss: {v}, Accuracy: "
        "9000/10000 (90%)"
    ),
    "records": each("Epoch {e}: loss {l}, val loss {v}\nBest val loss so far: 0.0001, saving to best.pt"),
    "both in one": each("Epoch {e} Loss (train/val): {l}/{v}"),
    "the measure first": each("Epoch {e}, loss: train {l}, val {v}"),
    "bars around": each(f"\r{bar(1, 50)}]\r{bar(50, 50)}]\n" + "Epoch [{e}/10] Loss: {l} Test Loss: {v}"),
    "settings first": each(
        "Step {s}: loss = {l}, eval loss = {v}", "Namespace(lr=0.1, loss=0.5)\nloss_weight: 0.7\n"
    ),
    "a closing test": each("Epoch {e} loss {l}\nEpoch {e} valid loss {v}", after="test loss 0.1234\n"),
    "chinese": each("Epoch {e} | \u8bad\u7ec3\u635f\u5931\uff1a{l} | \u9a8c\u8bc1\u635f\u5931\uff1a{v}"),
    "markdown": each("| {e} | {l} | {v} |", "Results\n\n| Epoch | Loss | Evaluation Loss |\n|---|---|---|\n"),
    "aligned": each("{z:<9} {l}    {v}    {a}  00:12", "epoch     train_loss  valid_loss  accuracy  time\n"),
    "quoted": each("> Iteration {s}, cost = {l}, validation cost = {v}\n> "),
}

# By engine: what it prints, and whether that has a held-out loss.
ENGINES = {
    "keras": [
        each(
            "Epoch {e}/10\n 5/50 [==>....] - ETA: 1s - loss: 7.0000\b\b\b\r50/50 [======] - 2s 5ms/step - "
            "loss: {l} - val_loss: {v}",
            after="7/7 [======] - 0s 1ms/step - loss: 0.0100\n",
        ),
        each(
            "Epoch {e}/10\n\x1b[1m50/50\x1b[0m \u2501\u2501\u2501 \x1b[1m2s\x1b[0m 5ms/step - accuracy: {a} "
            "- loss: {l} - val_accuracy: {a} - val_loss: {v} - learning_rate: 0.0010"
        ),
        each("Epoch {e}/10\n50/50 - 2s - 40ms/step - loss: {l} - val_loss: {v}"),
        each("{z},{l},NA,{v}", "epoch,loss,lr,val_loss\n"),
    ],
    "lightning": [
        each(
            "\rEpoch {z}: "
            + bar(25, 50)
            + ", v_num=2, train_loss={l}]\rValidation: "
            + bar(5, 5)
            + "]\rEpoch {z}: "
            + bar(50, 50)
            + ", v_num=2, train_loss={l}, val_loss={v}]"
        ),
        each(
            ",{s},0.001,,,\n{z},{s},,{l},,\n,{z},,,,9.9\n{z},{s},,,{v},",
            "epoch,step,lr-Adam,train_loss_step,val_loss_epoch,val_loss_step\n",
        ),
    ],
    "timm": [
        each(
            "Train: {z} [ 249/250 (100%)]  Loss: {l} (1.55)  Time: 0.21s, 932/s (0.23s, 867/s)  LR: 4.1e-04  "
            "Data: 0.01 (0.02)\n"
            "Test: [   0/299]  Time: 0.1 (0.1)  Loss: 5.0 (5.0)  Acc@1: 10.0 (10.0)\n"
            "Test: [ 299/299]  Time: 0.1 (0.1)  Loss: 0.11 ({v})  Acc@1: 100.0 ({p:.2f})"
        ),
        each("{z},{l},{v},{p},99", "epoch,train_loss,eval_loss,eval_top1,eval_top5\n"),
    ],
    "ultralytics": [
        each(
            "  {e},  {l},  0,  {a},  {v},  0,  0.1,  0.001,  0.001",
            "  epoch,  train/box_loss,  train/cls_loss,  metrics/mAP50-95(B),  val/box_loss,  "
            "val/cls_loss,  lr/pg0,  lr/pg1,  lr/pg2\n",
        ),
        each(
            "\n  Epoch  GPU_mem  box_loss  cls_loss  dfl_loss  Instances  Size\n  {e}/10  2.3G  9  9  9  21 "
            " 640: " + bar(3, 50) + "]\r"
            "  {e}/10  2.3G  {l}  0  0  21  640: " + bar(50, 50) + "]\n"
            "  Class  Images  Instances  Box(P  R  mAP50  "
            "mAP50-95): " + bar(5, 5) + "]\n  all  786  906  0.7  0.9  0.76  {a}"
        ),
    ],
    "mmengine": [
        each(
            "06/11 07:43:35 - mmengine - INFO - Iter(train) [{s:5}/40000]  lr: 1.0e-02  eta: 0:15:53  time: "
            "0.17  data_time: 0.01  memory: 2962  loss: {l}  decode.loss_ce: 0.1"
        ),
        each(
            '{{"lr": 0.01, "data_time": 0.1, "loss": {l}, "time": 0.3, '
            '"epoch": {e}, "iter": {s}, "step": {s}}}\n{{"accuracy/top1": {p}, "step": {e}}}'
        ),
        each(
            '{{"mode": "train", "epoch": {e}, "iter": 50, "lr": 0.01, "memory": 9, '
            '"data_time": 0.1, "loss": {l}, "time": 0.3}}\n'
            '{{"mode": "val", "epoch": {e}, "iter": 7, "lr": 0.01, "loss": {v}}}'
        ),
    ],
    "fairseq": [
        each(
            "2024-07-25 01:19:48 | INFO | train_inner | epoch 001:  {s} / 14632 loss={l}, nll_loss=4.8, "
            "wps=6068.4, num_updates={s}, lr=1e-04, gnorm=2.7\n"
            "2024-07-25 01:19:49 | INFO | valid | epoch 001 | valid on 'valid' subset | loss {v} | ppl "
            "13.3 | num_updates {s} | best_loss 0.01"
        ),
    ],
    "megatron": [
        each(
            " [2025-01-01 10:00:00] iteration {s:8}/ 5000 | consumed samples: 2560 | elapsed time per "
            "iteration (ms): 490.4 | learning rate: 9.3E-05 | "
            "global batch size: 256 | lm loss: {x:.6E} | loss scale: 1.0 | grad norm: 7.7 | number of "
            "skipped iterations:   0 | number of nan iterations:   0 |\n"
            " validation loss at iteration {s} | lm loss value: {y:.6E} | lm loss PPL: 1.4E+04 |",
            after=" validation loss at iteration 1000 on test set | lm loss value: 1.0E-02 | lm loss PPL: "
            "1.0E+00 |\n",
        ),
        each(
            "Training epoch 0, iteration {s}/9999 | lr: 1e-05 | global_batch_size: 128 | global_step: {s} | "
            "reduced_train_loss: {l} | train_step_timing in s: 12.2 | val_loss: {v}"
        ),
    ],
    "torchtitan": [
        each(
            "[rank0]:[titan] 2026-05-22 18:20:37,176 - root - INFO - step: {s}  loss: -1.0000  grad_norm:  "
            "2.3438  memory: 13.52GiB(43.13%)  tps: 3,363  mfu: N/A\n"
            "[rank7]:[titan] 2026-05-22 18:20:37,176 - root - INFO - step: {s}  loss:  {l}  grad_norm:  "
            "2.3438  memory: 13.52GiB(43.13%)  tps: 3,363  mfu: N/A\n"
            "[rank7]:[titan] 2026-05-22 18:20:38,176 - root - INFO - validate step: {s}  loss:  {v}  "
            "memory: 13.52GiB(43.13%)"
        ),
    ],
    "nanogpt": [
        each("step {s}: train loss {l}, val loss {v}\niter {s}: loss {l}, time 18.2ms, mfu -100.00%"),
        each("{s} val {v}\n{s} hella 0.25\n{s} train {l}"),
        each("s:{s} tel:{v}\ns:{s} eval:0.29\ns:{s} trl:{l} lr:0.000009 norm:2.1"),
        each(
            "step {s}/19552 | loss {l} (+0.3z)| norm 2.1 (-0.1z)| lr 9.0e-06 | 300 ms | 40.1% bf16 MFU\nval "
            "loss {v}"
        ),
        each(
            "step:{s}/6200 train_loss:{l} train_time:24564ms step_avg:nanms\nstep:{s}/6200 val_loss:{v} "
            "train_time:24564ms step_avg:213.6ms",
            'print0(f"step:{step}/{n} val_loss:{val_loss:.4f}")\nval_loss = 0.0\n',
        ),
        each(
            "step {s:05}/21400 (0.05%) | loss: {l} | lrm: 1.00 | dt: 480ms | tok/sec: 1,090,000 | mfu: "
            "48.2\nStep {s:05} | Validation bpb: {v}"
        ),
    ],
    "lerobot": [
        each(
            "INFO 2025-12-07 05:56:39 ot_train.py:351 step:{s} smpl:608K ep:1K epch:0.{e:02} loss:{l} "
            "grdn:0.226 "
            "lr:3.2e-05 updt_s:0.395"
        ).replace("step:1000", "step:1K")
    ],
    "verl": [
        each("(TaskRunner pid=1) step:{s} - train/loss:{l} - train/lr(1e-3):0.005\nstep:{s} - val/loss:{v}")
    ],
    "openrlhf": [
        each("Train step of epoch 0: 1%|# | {s}/5000 [00:02<00:03, 9.1it/s, gpt_loss={l}, lr=1e-5]")
    ],
}

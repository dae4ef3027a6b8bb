; Shares a kernel's tasks among threads. See jit.py.
;
; The pool is an array of words. Each group of 16 has a cache line to itself:
;   0: the number of shares, 1: the kernel, 2: its words, 3: its tasks;  16: the shares that are finished;
;   32 + 16 n: 1 while share n waits for a thread.

; Offers this core to any thread that waits for it. BLAS's threads spin for a while after each product, so
; two of ours may be left to share one core, and then the one that waits must not keep it from the one that works.
declare i32 @give_way()

; Does share n, unless another thread has taken it. Returns whether it did.
define internal i1 @take(ptr %pool, i64 %n) {
  %line = mul i64 %n, 16
  %place = add i64 %line, 32
  %flag = getelementptr i64, ptr %pool, i64 %place
  %seen = load atomic i64, ptr %flag monotonic, align 8
  %waits = icmp eq i64 %seen, 1
  br i1 %waits, label %claim, label %no
claim:
  %was = atomicrmw xchg ptr %flag, i64 0 acquire
  %won = icmp eq i64 %was, 1
  br i1 %won, label %work, label %no
work:
  %shares = load i64, ptr %pool
  %at_kernel = getelementptr i64, ptr %pool, i64 1
  %at_words = getelementptr i64, ptr %pool, i64 2
  %at_tasks = getelementptr i64, ptr %pool, i64 3
  %kernel = load ptr, ptr %at_kernel
  %words = load ptr, ptr %at_words
  %tasks = load i64, ptr %at_tasks
  %before = mul i64 %tasks, %n
  %through = add i64 %before, %tasks
  %first = udiv i64 %before, %shares
  %last = udiv i64 %through, %shares
  call void %kernel(ptr %words, i64 %first, i64 %last)
  %finished = getelementptr i64, ptr %pool, i64 16
  %count = atomicrmw add ptr %finished, i64 1 release
  ret i1 true
no:
  ret i1 false
}

; A helper thread takes share n of each kernel, until it has looked `patience` times in vain.
define void @help(ptr %pool, i64 %n, i64 %patience) {
  br label %look
look:
  %idle = phi i64 [0, %0], [%next, %look]
  %did = call i1 @take(ptr %pool, i64 %n)
  call i32 @give_way()
  %more = add i64 %idle, 1
  %next = select i1 %did, i64 0, i64 %more
  %tired = icmp ugt i64 %next, %patience
  br i1 %tired, label %end, label %look
end:
  ret void
}

; Runs one kernel in that many shares. It takes over any that no helper has begun, so it never waits for a
; thread that sleeps.
define internal void @share_out(ptr %pool, i64 %shares, ptr %kernel, ptr %words, i64 %tasks) {
  %at_kernel = getelementptr i64, ptr %pool, i64 1
  %at_words = getelementptr i64, ptr %pool, i64 2
  %at_tasks = getelementptr i64, ptr %pool, i64 3
  %finished = getelementptr i64, ptr %pool, i64 16
  store i64 %shares, ptr %pool
  store ptr %kernel, ptr %at_kernel
  store ptr %words, ptr %at_words
  store i64 %tasks, ptr %at_tasks
  store atomic i64 0, ptr %finished monotonic, align 8
  br label %offer
offer:
  %i = phi i64 [0, %0], [%after_i, %offer]
  %line = mul i64 %i, 16
  %place = add i64 %line, 32
  %flag = getelementptr i64, ptr %pool, i64 %place
  store atomic i64 1, ptr %flag release, align 8
  %after_i = add i64 %i, 1
  %offers_more = icmp ult i64 %after_i, %shares
  br i1 %offers_more, label %offer, label %work
work:
  %n = phi i64 [0, %offer], [%after_n, %work]
  %did = call i1 @take(ptr %pool, i64 %n)
  %after_n = add i64 %n, 1
  %works_more = icmp ult i64 %after_n, %shares
  br i1 %works_more, label %work, label %wait
wait:
  %count = load atomic i64, ptr %finished acquire, align 8
  %is_done = icmp eq i64 %count, %shares
  br i1 %is_done, label %end, label %pause
pause:
  call i32 @give_way()
  br label %wait
end:
  ret void
}

; Runs the launches from `start` up to `stop`. Each is its kernel, its tasks, the most threads that are worth
; using, the count of its words, and those words.
define void @run(ptr %pool, i64 %threads, ptr %start, ptr %stop) {
  br label %launch
launch:
  %at = phi ptr [%start, %0], [%next, %go_on]
  %at_tasks = getelementptr i64, ptr %at, i64 1
  %at_most = getelementptr i64, ptr %at, i64 2
  %at_count = getelementptr i64, ptr %at, i64 3
  %words = getelementptr i64, ptr %at, i64 4
  %kernel = load ptr, ptr %at
  %tasks = load i64, ptr %at_tasks
  %most = load i64, ptr %at_most
  %count = load i64, ptr %at_count
  %is_limited = icmp ult i64 %most, %threads
  %shares = select i1 %is_limited, i64 %most, i64 %threads
  %is_shared = icmp ugt i64 %shares, 1
  br i1 %is_shared, label %together, label %alone
together:
  call void @share_out(ptr %pool, i64 %shares, ptr %kernel, ptr %words, i64 %tasks)
  br label %go_on
alone:
  call void %kernel(ptr %words, i64 0, i64 %tasks)
  br label %go_on
go_on:
  %next = getelementptr i64, ptr %words, i64 %count
  %has_more = icmp ult ptr %next, %stop
  br i1 %has_more, label %launch, label %end
end:
  ret void
}

;;; Conditions through `unwind-protect`, and enough garbage for collections.
(defvar *guards* 0)

(defun one-step (x rare)
  (unwind-protect
       (cond ((zerop (mod x 97)) (throw 'odd (1+ x)))
             (t (floor (length (make-list (mod x 900))) (- (mod x 1009) rare))))
    (incf *guards*)))

(defun main (word)
  (let ((rare (parse-integer word)))
    (format t "~d ~d~%"
            (loop for x from 1 to 20000
                  sum (handler-case (catch 'odd (one-step x rare)) (division-by-zero () 1000)))
            *guards*)))

#+ecl (progn (main (si:argv 1)) (si:exit 0))
